<?php
// Usage: php sessions.php HOST PORT. Uses the cache directly, then as a session store.

function check(string $what, $got, $wanted): void
{
    if ($got !== $wanted) {
        fwrite(STDERR, "$what: got " . var_export($got, true) . "\n");
        exit(1);
    }
}

[, $host, $port] = $argv;

foreach ([false, true] as $binary) {
    $cache = new Memcached();
    $cache->setOption(Memcached::OPT_BINARY_PROTOCOL, $binary);
    $cache->addServer($host, (int) $port);
    check('flush', $cache->flush(), true);
    $items = ['list' => [1, 2.5, 'three'], 'large' => random_bytes(300000), 'empty' => '', 'n' => 5];
    check('setMulti', $cache->setMulti($items, 100), true);
    check('getMulti', $cache->getMulti([...array_keys($items), 'absent']), $items);
    check('add', $cache->add('n', 0), false);
    check('increment', $cache->increment('n', 2), 7);
    $token = $cache->get('list', null, Memcached::GET_EXTENDED)['cas'];
    check('cas', [$cache->cas($token, 'list', 1), $cache->cas($token, 'list', 2)], [true, false]);
    check('touch', $cache->touch('list', 50), true);
    check('delete', [$cache->delete('list'), $cache->get('list')], [true, false]);
    check('stats', $cache->getStats()["$host:$port"]['curr_items'], 3);
}

ini_set('session.save_handler', 'memcached');
ini_set('session.save_path', "$host:$port");
ini_set('session.use_cookies', '0');
for ($visit = 1; $visit <= 3; $visit++) {
    session_id('visitor');
    check('session_start', session_start(), true);
    check('lock', $cache->add('memc.sess.key.lock.visitor', 1), false);
    $_SESSION['visits'] = ($_SESSION['visits'] ?? 0) + 1;
    session_write_close();
}
echo "done\n";
