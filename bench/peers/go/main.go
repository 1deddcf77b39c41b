// The benchmark's load generator and consumer for Gazette, written against its public packages.
//
//	load JOB         runs one job, and talks to the harness as ../talk.py describes
//	load serve ...   is a process of the consumer in counter.go
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"hash/crc32"
	"log"
	"os"
	"sync"
	"time"

	pb "go.gazette.dev/core/broker/protocol"
	"go.gazette.dev/core/mainboilerplate"
	"go.gazette.dev/core/mainboilerplate/runconsumer"
)

const (
	recordBytes = 100
	blockBytes  = 1 << 20
)

var job struct {
	Load, Name, Codec, Data, Store, Root string
	Count, Width, Transaction            int
	Flush                                bool
	Brokers, Consumers                   []pb.Endpoint
}

var (
	ctx     = pb.WithDispatchDefault(context.Background())
	brokers pb.RoutedJournalClient
	data    []byte
	orders  = bufio.NewReader(os.Stdin)
)

type facts map[string]any

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func say(mark string, about facts) {
	check(json.NewEncoder(os.Stdout).Encode([]any{mark, about}))
}

func hear() { must(orders.ReadByte()) }

func pause(mark string, about facts) {
	say(mark, about)
	hear()
}

// piece is the data's nth record or block. The data repeats without end.
func piece(n, size int) []byte {
	at := n % (len(data) / size) * size
	return data[at : at+size]
}

type digest struct {
	Size int    `json:"size"`
	CRC  uint32 `json:"crc"`
}

func (d *digest) Write(content []byte) (int, error) {
	d.Size += len(content)
	d.CRC = crc32.Update(d.CRC, crc32.IEEETable, content)
	return len(content), nil
}

// together starts work in that many goroutines, and returns the function that waits for them.
func together(count int, work func(int)) func() {
	var group sync.WaitGroup
	for n := range count {
		group.Go(func() { work(n) })
	}
	return group.Wait
}

// With a cache of routes, calls go straight to the process that can answer them.
func routed(address pb.Endpoint) *mainboilerplate.ClientConfig {
	config := new(mainboilerplate.ClientConfig)
	config.Address, config.Cache.Size, config.Cache.TTL = address, 1024, time.Hour
	return config
}

func main() {
	if os.Args[1] == "serve" {
		runconsumer.Main(new(counter))
		return
	}
	check(json.Unmarshal([]byte(os.Args[1]), &job))
	data = must(os.ReadFile(job.Data))
	pb.RegisterGRPCDispatcher("local")
	brokers = routed(job.Brokers[0]).MustRoutedJournalClient(ctx)
	loads := map[string]func() facts{
		"bulk": bulk, "latency": latency, "writers": writers, "readers": readers, "pulse": pulse,
		"publish": publish, "backfill": backfill, "count": count, "shard_pulse": shardPulse,
	}
	say("found", loads[job.Load]())
}
