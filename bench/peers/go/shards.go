package main

import (
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"time"

	pb "go.gazette.dev/core/broker/protocol"
	"go.gazette.dev/core/consumer"
	pc "go.gazette.dev/core/consumer/protocol"
	"go.gazette.dev/core/labels"
)

type shard struct {
	*source
	id     pc.ShardID
	shards pc.RoutedShardClient
	route  pb.Route
}

// newShard returns once there is a replica in each consumer process, and all are ready.
func newShard(minTxn time.Duration) *shard {
	s := &shard{source: newSource(), id: pc.ShardID(job.Name)}
	s.shards = routed(job.Consumers[0]).MustRoutedShardClient(ctx)
	log := specOf("recovery/" + job.Name)
	log.LabelSet = pb.MustLabelSet(labels.ContentType, labels.ContentType_RecoveryLog)
	log.Fragment.CompressionCodec = pb.CompressionCodec_SNAPPY
	create(log)
	spec := &pc.ShardSpec{
		Id:                s.id,
		Sources:           []pc.ShardSpec_Source{{Journal: s.journal}},
		RecoveryLogPrefix: "recovery",
		HintPrefix:        "/hints",
		HintBackups:       1,
		MinTxnDuration:    minTxn,
		MaxTxnDuration:    500 * time.Millisecond,
		HotStandbys:       uint32(len(job.Consumers) - 1),
	}
	must(consumer.ApplyShards(ctx, s.shards, &pc.ApplyRequest{Changes: []pc.ApplyRequest_Change{{Upsert: spec}}}))

	request := &pc.ListRequest{Selector: pb.LabelSelector{Include: pb.MustLabelSet("id", job.Name)}}
	for ; ; time.Sleep(poll) {
		listed := must(consumer.ListShards(ctx, s.shards, request)).Shards[0]
		starting := slices.ContainsFunc(listed.Status, func(each pc.ReplicaStatus) bool {
			return each.Code < pc.ReplicaStatus_STANDBY
		})
		if s.route = listed.Route; !starting && len(listed.Status) == len(job.Consumers) &&
			s.route.Primary >= 0 && listed.Status[s.route.Primary].Code == pc.ReplicaStatus_PRIMARY {
			return s
		}
	}
}

func (s *shard) get(process pb.Endpoint, path string) (answer map[string]uint64) {
	response := must(http.Get(string(process) + path + "?shard=" + job.Name))
	defer response.Body.Close()
	check(json.NewDecoder(response.Body).Decode(&answer))
	return answer
}

func (s *shard) open() {
	for _, process := range job.Consumers {
		s.get(process, "/open")
	}
}

// await returns the primary's endpoint, once it has committed its input up to that offset.
func (s *shard) await(end int64) (primary pb.Endpoint) {
	request := &pc.StatRequest{Shard: s.id, ReadThrough: pb.Offsets{s.journal: end}}
	insist(job.Name, s.shards, func(ctx context.Context) error {
		answer, err := consumer.StatShard(ctx, s.shards, request)
		if err == nil {
			primary = answer.Header.Route.Endpoints[answer.Header.Route.Primary]
		}
		return err
	})
	return primary
}

func count() facts {
	// With no least duration, it would commit whenever it had caught up with its own reader.
	s := newShard(100 * time.Millisecond)
	end := s.publish(0, job.Count, false)
	flush(s.journal)
	pause("ready", nil)
	s.open()
	primary := s.await(end)
	pause("done", nil)
	return facts{"counts": s.get(primary, "/counts")}
}

func shardPulse() facts {
	s := newShard(0)
	s.shards = routed(roles(s.route)["follower"].(pb.Endpoint)).MustRoutedShardClient(ctx)
	s.open()
	primary := s.await(s.publish(0, len(s.events), false))
	pause("ready", roles(s.route))
	for n := range job.Count {
		hear()
		primary = s.await(s.publish(n, 1, false))
		say("acknowledged", nil)
	}
	pause("done", nil)
	return facts{"counts": s.get(primary, "/counts")}
}
