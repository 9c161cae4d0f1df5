// Usage: go run gomemcache.go HOST:PORT. Goroutines race to add to one number by compare-and-swap.
package main

import (
	"log"
	"os"
	"strconv"
	"sync"
	"time"

	"github.com/bradfitz/gomemcache/memcache"
)

const racers, additions = 8, 25

func check(what string, got, wanted interface{}) {
	if got != wanted {
		log.Fatalf("%s: got %v, wanted %v", what, got, wanted)
	}
}

func addOne(cache *memcache.Client) {
	for {
		item, err := cache.Get("sum")
		check("get", err, nil)
		sum, _ := strconv.Atoi(string(item.Value))
		item.Value = []byte(strconv.Itoa(sum + 1))
		if err = cache.CompareAndSwap(item); err != memcache.ErrCASConflict {
			check("cas", err, nil)
			return
		}
	}
}

func main() {
	cache := memcache.New(os.Args[1])
	cache.Timeout = 30 * time.Second
	zero := &memcache.Item{Key: "sum", Value: []byte("0"), Flags: 9}
	check("add", cache.Add(zero), nil)
	check("second add", cache.Add(zero), memcache.ErrNotStored)

	var group sync.WaitGroup
	for racer := 0; racer < racers; racer++ {
		group.Add(1)
		go func() {
			defer group.Done()
			for addition := 0; addition < additions; addition++ {
				addOne(cache)
			}
		}()
	}
	group.Wait()

	sum, _ := cache.Increment("sum", 1)
	check("sum", sum, uint64(racers*additions+1))
	check("touch", cache.Touch("sum", 100), nil)
	check("set", cache.Set(&memcache.Item{Key: "last", Value: []byte("from go")}), nil)
	items, _ := cache.GetMulti([]string{"sum", "absent", "last"})
	check("hits", len(items), 2)
	check("flags", items["sum"].Flags, uint32(9))
	check("delete", cache.Delete("sum"), nil)
	check("second delete", cache.Delete("sum"), memcache.ErrCacheMiss)
}
