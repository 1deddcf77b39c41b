package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"time"

	"go.gazette.dev/core/broker/client"
	pb "go.gazette.dev/core/broker/protocol"
)

const (
	blocksInFlight = 8
	subscribing    = time.Second
)

func bulk() facts {
	journal := create(specOf(job.Name))
	pause("ready", nil)
	together(blocksInFlight, func(first int) {
		for n := first; n < job.Count; n += blocksInFlight {
			write(journal, piece(n, blockBytes))
		}
	})()
	say("acknowledged", nil)
	if job.Flush {
		flush(journal)
	}
	pause("done", nil)

	var sums []uint32
	for content, block := whole(journal), make([]byte, blockBytes); ; {
		_, err := io.ReadFull(content, block)
		if err == io.EOF {
			return facts{"sums": sums}
		}
		check(err)
		sums = append(sums, crc32.ChecksumIEEE(block))
	}
}

func latency() facts {
	journal, tail := create(specOf(job.Name)), new(digest)
	acknowledged, heard := make([]int64, 0, job.Count), make([]int64, 0, job.Count)
	wait := together(1, func(int) {
		content, record := bufio.NewReader(reader(journal, 0)), make([]byte, recordBytes)
		for range job.Count {
			must(io.ReadFull(content, record))
			heard = append(heard, time.Now().UnixNano())
			tail.Write(record)
		}
	})
	time.Sleep(subscribing)
	pause("ready", nil)
	// As in Gazette's AppendService, what falls due during one append goes in the next.
	// This leaves out that service's temporary file.
	for ticks := make([]byte, 4096); len(acknowledged) < job.Count; {
		var content []byte
		due := must(orders.Read(ticks))
		for n := range due {
			content = append(content, piece(len(acknowledged)+n, recordBytes)...)
		}
		write(journal, content)
		acknowledged = append(acknowledged, slices.Repeat([]int64{time.Now().UnixNano()}, due)...)
	}
	wait()
	pause("done", nil)
	return facts{"acknowledged": acknowledged, "heard": heard, "digests": []*digest{tail}}
}

func writers() facts {
	journals, each := make([]pb.Journal, job.Width), job.Count/job.Width
	for n := range journals {
		journals[n] = create(specOf(fmt.Sprintf("%s-%d", job.Name, n)))
	}
	time.Sleep(subscribing) // The allocator may still be moving primaries.
	for _, journal := range journals {
		create(specOf(string(journal)))
	}
	pause("ready", nil)
	together(job.Width, func(writer int) {
		for n := range each {
			write(journals[writer], piece(writer*each+n, recordBytes))
		}
	})()
	pause("done", nil)
	return facts{"digests": []*digest{readBack(journals...)}}
}

func readers() facts {
	journal, tails := create(specOf(job.Name)), make([]digest, job.Width)
	wait := together(job.Width, func(n int) {
		must(io.CopyN(&tails[n], reader(journal, 0), int64(job.Count*recordBytes)))
	})
	time.Sleep(subscribing)
	pause("ready", nil)
	for n := range job.Count {
		write(journal, piece(n, recordBytes))
	}
	wait()
	pause("done", nil)
	return facts{"digests": tails}
}

// roles names a route's primary and one other member by their endpoints.
func roles(route pb.Route) facts {
	other := (int(route.Primary) + 1) % len(route.Endpoints)
	return facts{"primary": route.Endpoints[route.Primary], "follower": route.Endpoints[other]}
}

func pulse() facts {
	journal := create(specOf(job.Name))
	selector := pb.LabelSelector{Include: pb.MustLabelSet("name", job.Name)}
	route := must(client.ListAllJournals(ctx, brokers, pb.ListRequest{Selector: selector})).Journals[0].Route
	// The spare broker stands in for a load balancer, which outlives the fault.
	spare := slices.IndexFunc(job.Brokers, func(each pb.Endpoint) bool {
		return !slices.Contains(route.Endpoints, each)
	})
	brokers = routed(job.Brokers[spare]).MustRoutedJournalClient(ctx)
	write(journal, nil)
	pause("ready", roles(route))
	for n := range job.Count {
		hear()
		request := pb.AppendRequest{Journal: journal, Offset: int64(n * recordBytes)}
		insist(job.Name, brokers, func(ctx context.Context) error {
			_, err := send(ctx, request, piece(n, recordBytes))
			if errors.Is(err, client.ErrWrongAppendOffset) {
				return nil // An earlier try has committed.
			}
			return err
		})
		say("acknowledged", nil)
	}
	pause("done", nil)
	return facts{"digests": []*digest{readBack(journal)}}
}
