package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/segmentio/encoding/json"
	"go.gazette.dev/core/broker/client"
	pb "go.gazette.dev/core/broker/protocol"
	"go.gazette.dev/core/labels"
	"go.gazette.dev/core/message"
)

type fields struct {
	UUID   message.UUID `json:"_uuid"`
	ID     string       `json:"id,omitempty"`
	User   string       `json:"user,omitempty"`
	Page   string       `json:"page,omitempty"`
	Amount int64        `json:"amount,omitempty"`
	At     int64        `json:"at,omitempty"`
}

type event fields

func (e *event) GetUUID() message.UUID                         { return e.UUID }
func (e *event) SetUUID(id message.UUID)                       { e.UUID = id }
func (e *event) NewAcknowledgement(pb.Journal) message.Message { return new(event) }
func (e *event) isAcknowledgement() bool                       { return message.GetFlags(e.UUID) == message.Flag_ACK_TXN }

// Gazette's hooks for a faster JSON library than Go's own, as msgspec is faster than Python's.
func (e *event) UnmarshalJSON(line []byte) error { return json.Unmarshal(line, (*fields)(e)) }

func (e *event) MarshalJSONTo(to *bufio.Writer) (int, error) {
	return to.Write(append(must(json.Append(to.AvailableBuffer(), (*fields)(e), 0)), '\n'))
}

func newEvent(*pb.JournalSpec) (message.Message, error) { return new(event), nil }

type source struct {
	journal   pb.Journal
	events    []event
	appends   *client.AppendService
	publisher *message.Publisher
}

func newSource() *source {
	s := &source{journal: create(specOf(job.Name)), appends: client.NewAppendService(ctx, brokers)}
	s.publisher, s.events = message.NewPublisher(s.appends, nil), make([]event, len(data)/recordBytes)
	for n := range s.events {
		check(s.events[n].UnmarshalJSON(piece(n, recordBytes)))
	}
	return s
}

func (s *source) mapping(message.Mappable) (pb.Journal, string, error) {
	return s.journal, labels.ContentType_JSONLines, nil
}

// publish writes those events, and returns the journal's end once they are acknowledged.
func (s *source) publish(first, count int, pending bool) int64 {
	var last *client.AsyncAppend
	call := s.publisher.PublishCommitted
	if pending {
		call = s.publisher.PublishUncommitted
	}
	for n, to := first, s.mapping; n < first+count; n++ {
		last = must(call(to, &s.events[n%len(s.events)]))
	}
	check(last.Err())
	return last.Response().Commit.End
}

func (s *source) commit() { write(s.journal, must(s.publisher.BuildAckIntents())[0].Intent) }

func eachCommitted(content *client.RetryReader, visit func(*event)) {
	// The ring holds a whole transaction, so that none is read twice.
	messages := message.NewReadCommittedIter(content, newEvent, message.NewSequencer(nil, nil, 8192))
	for {
		next, err := messages.Next()
		if errors.Is(err, io.EOF) {
			return
		}
		if found := must(next, err).Message.(*event); !found.isAcknowledgement() {
			visit(found)
		}
	}
}

func publish() facts {
	s := newSource()
	pause("ready", nil)
	s.publish(0, job.Count, false)
	say("acknowledged", nil)
	flush(s.journal)
	pause("done", nil)

	found := new(digest)
	eachCommitted(whole(s.journal), func(e *event) {
		const line = `{"id":"%s","user":"%s","page":"%s","amount":%d,"at":%d}` + "\n"
		fmt.Fprintf(found, line, e.ID, e.User, e.Page, e.Amount, e.At)
	})
	return facts{"digests": []*digest{found}}
}

func backfill() facts {
	s := newSource()
	for first := 0; first < job.Count; first += job.Transaction {
		s.publish(first, min(job.Transaction, job.Count-first), true)
		s.commit()
	}
	end := s.publish(0, job.Transaction, true) // Never committed.
	flush(s.journal)
	for slices.ContainsFunc(
		must(client.ListAllFragments(ctx, brokers, pb.FragmentsRequest{Journal: s.journal})).Fragments,
		func(each pb.FragmentsResponse__Fragment) bool { return each.Spec.BackingStore == "" },
	) {
		time.Sleep(poll)
	}
	client.InstallFileTransport(job.Root)
	request := pb.ReadRequest{Journal: s.journal, Block: true, EndOffset: end, DoNotProxy: true}

	var messages, amount int64
	pause("ready", nil)
	eachCommitted(client.NewRetryReader(ctx, brokers, request), func(e *event) {
		messages++
		amount += e.Amount
	})
	pause("done", nil)
	return facts{"messages": messages, "amount": amount}
}
