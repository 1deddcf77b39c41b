package main

import (
	"encoding/json"
	"maps"
	"net/http"
	"sync"

	pb "go.gazette.dev/core/broker/protocol"
	"go.gazette.dev/core/consumer"
	pc "go.gazette.dev/core/consumer/protocol"
	"go.gazette.dev/core/consumer/recoverylog"
	"go.gazette.dev/core/mainboilerplate/runconsumer"
	"go.gazette.dev/core/message"
)

// counter counts events by user, exactly once. Its state is a map, which each commit saves whole:
// of Gazette's stores, that is the one that needs no C library.
type counter struct {
	service *consumer.Service
	gates   sync.Map
	lock    sync.Mutex // Held for each transaction.
}

func (c *counter) NewConfig() runconsumer.Config { return new(runconsumer.BaseConfig) }

func (c *counter) InitApplication(args runconsumer.InitArgs) error {
	c.service = args.Service
	for path, handle := range map[string]func(pc.ShardID) map[string]uint64{"/open": c.open, "/counts": c.counts} {
		args.Server.HTTPMux.HandleFunc(path, func(to http.ResponseWriter, request *http.Request) {
			check(json.NewEncoder(to).Encode(handle(pc.ShardID(request.FormValue("shard")))))
		})
	}
	return nil
}

// A shard waits at its gate while its backlog is written, so that only consuming is timed.
func (c *counter) gate(id pc.ShardID) chan struct{} {
	gate, _ := c.gates.LoadOrStore(id, make(chan struct{}))
	return gate.(chan struct{})
}

func (c *counter) open(id pc.ShardID) map[string]uint64 {
	close(c.gate(id))
	return nil
}

func (c *counter) counts(id pc.ShardID) map[string]uint64 {
	resolved := must(c.service.Resolver.Resolve(consumer.ResolveArgs{Context: ctx, ShardID: id}))
	defer resolved.Done()
	c.lock.Lock()
	defer c.lock.Unlock()
	return maps.Clone(state(resolved.Store))
}

func state(store consumer.Store) map[string]uint64 {
	return *store.(*consumer.JSONFileStore).State.(*map[string]uint64)
}

func (c *counter) NewStore(_ consumer.Shard, recorder *recoverylog.Recorder) (consumer.Store, error) {
	return consumer.NewJSONFileStore(recorder, &map[string]uint64{})
}

func (c *counter) NewMessage(spec *pb.JournalSpec) (message.Message, error) { return newEvent(spec) }

func (c *counter) BeginTxn(shard consumer.Shard, _ consumer.Store) error {
	<-c.gate(shard.Spec().Id)
	c.lock.Lock()
	return nil
}

func (c *counter) ConsumeMessage(_ consumer.Shard, store consumer.Store, next message.Envelope, _ *message.Publisher) error {
	if found := next.Message.(*event); !found.isAcknowledgement() {
		state(store)[found.User]++
	}
	return nil
}

func (c *counter) FinalizeTxn(consumer.Shard, consumer.Store, *message.Publisher) error {
	c.lock.Unlock()
	return nil
}

func (c *counter) FinishedTxn(consumer.Shard, consumer.Store, consumer.OpFuture) {}
