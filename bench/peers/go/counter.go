package main

import (
	"encoding/binary"
	"encoding/json"
	"net/http"
	"sync"

	pb "go.gazette.dev/core/broker/protocol"
	"go.gazette.dev/core/consumer"
	pc "go.gazette.dev/core/consumer/protocol"
	"go.gazette.dev/core/consumer/recoverylog"
	rocks "go.gazette.dev/core/consumer/store-rocksdb"
	"go.gazette.dev/core/mainboilerplate/runconsumer"
	"go.gazette.dev/core/message"
)

// counter counts events by user, exactly once, in RocksDB. A transaction adds up in memory, and
// then reads and writes each of its keys once.
type counter struct {
	service *consumer.Service
	gates   sync.Map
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
	store, found := resolved.Store.(*rocks.Store), map[string]uint64{}
	keys := store.DB.NewIterator(store.ReadOptions)
	defer keys.Close()
	for keys.Seek([]byte{1}); keys.Valid(); keys.Next() { // Gazette's own keys begin with 0.
		found[string(keys.Key().Data())], _ = binary.Uvarint(keys.Value().Data())
	}
	return found
}

func (c *counter) NewStore(_ consumer.Shard, recorder *recoverylog.Recorder) (consumer.Store, error) {
	store := rocks.NewStore(recorder)
	store.Cache = map[string]uint64{}
	return store, store.Open()
}

func (c *counter) NewMessage(spec *pb.JournalSpec) (message.Message, error) { return newEvent(spec) }

func (c *counter) BeginTxn(shard consumer.Shard, _ consumer.Store) error {
	<-c.gate(shard.Spec().Id)
	return nil
}

func (c *counter) ConsumeMessage(_ consumer.Shard, store consumer.Store, next message.Envelope, _ *message.Publisher) error {
	if found := next.Message.(*event); !found.isAcknowledgement() {
		store.(*rocks.Store).Cache.(map[string]uint64)[found.User]++
	}
	return nil
}

func (c *counter) FinalizeTxn(_ consumer.Shard, state consumer.Store, _ *message.Publisher) error {
	store := state.(*rocks.Store)
	added := store.Cache.(map[string]uint64)
	for user, more := range added {
		before, _ := binary.Uvarint(must(store.DB.GetBytes(store.ReadOptions, []byte(user))))
		store.WriteBatch.Put([]byte(user), binary.AppendUvarint(nil, before+more))
	}
	clear(added)
	return nil
}

func (c *counter) FinishedTxn(consumer.Shard, consumer.Store, consumer.OpFuture) {}
