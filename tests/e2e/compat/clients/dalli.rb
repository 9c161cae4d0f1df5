# Usage: ruby dalli.rb HOST:PORT. Does what a Rails cache store would.
require 'dalli'

def check(what, got, wanted)
  abort "#{what}: got #{got.inspect[0, 200]}" unless got == wanted
end

cache = Dalli::Client.new(ARGV.fetch(0), namespace: 'app', socket_timeout: 30)
items = (1..300).to_h { |number| ["key#{number}", { number: number }] }
items['large'] = Random.new(1).bytes(500_000)

cache.multi { items.each { |key, value| cache.set(key, value, 100) } }
check 'get_multi', cache.get_multi(*items.keys, 'absent'), items
check 'fetch', [cache.fetch('lazy') { 1 }, cache.fetch('lazy') { 2 }], [1, 1]
check 'add', cache.add('lazy', 3), false
cache.cas('lazy') { |value| value + 10 }
check 'cas', cache.get('lazy'), 11
check 'counter', [cache.incr('n', 1, 0, 40), cache.incr('n', 2), cache.decr('n', 50)], [40, 42, 0]
check 'touch', [cache.touch('lazy', 9), cache.touch('absent', 9)], [true, nil]
cache.delete('lazy')
check 'delete', cache.get('lazy'), nil
check 'stats', cache.stats.values.first['curr_items'], '302'
cache.flush
check 'flush', cache.get('key1'), nil
cache.set('last', 'from', 0, raw: true)
cache.append('last', ' ruby')
