// Publishes and reads messages with Gazette's own client, in the framing of the journal's label.
//
//	messages publish ADDRESS JOURNAL   each line of input is a message; one that starts with +
//	                                   joins a transaction, which the line "commit" ends
//	messages read ADDRESS JOURNAL      prints the committed messages, a line each
package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/google/uuid"
	"go.gazette.dev/core/broker/client"
	pb "go.gazette.dev/core/broker/protocol"
	"go.gazette.dev/core/mainboilerplate"
	"go.gazette.dev/core/message"
	"google.golang.org/protobuf/encoding/protowire"
)

// As Protobuf, it is `bytes uuid = 1; string text = 2`.
type line struct {
	ID   uuid.UUID `json:"_uuid"`
	Text string    `json:"text,omitempty"`
}

func (l *line) GetUUID() message.UUID                         { return l.ID }
func (l *line) SetUUID(id message.UUID)                       { l.ID = id }
func (l *line) NewAcknowledgement(pb.Journal) message.Message { return new(line) }

func (l *line) MarshalCSV() ([]string, error) { return []string{l.ID.String(), l.Text}, nil }

func (l *line) UnmarshalCSV(fields []string) (err error) {
	l.Text = fields[1]
	l.ID, err = uuid.Parse(fields[0])
	return err
}

func (l *line) payload() (b []byte) {
	for index, value := range [][]byte{l.ID[:], []byte(l.Text)} {
		if len(value) > 0 {
			b = protowire.AppendTag(b, protowire.Number(index+1), protowire.BytesType)
			b = protowire.AppendBytes(b, value)
		}
	}
	return b
}

func (l *line) ProtoSize() int                  { return len(l.payload()) }
func (l *line) MarshalTo(b []byte) (int, error) { return copy(b, l.payload()), nil }

func (l *line) Unmarshal(b []byte) error {
	for len(b) > 0 {
		number, _, tagSize := protowire.ConsumeTag(b)
		if tagSize < 0 {
			return protowire.ParseError(tagSize)
		}
		value, size := protowire.ConsumeBytes(b[tagSize:])
		if size < 0 {
			return protowire.ParseError(size)
		}
		if number == 1 {
			copy(l.ID[:], value)
		} else {
			l.Text = string(value)
		}
		b = b[tagSize+size:]
	}
	return nil
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func publish(ctx context.Context, brokers pb.RoutedJournalClient, journal pb.Journal) {
	contentType := must(client.GetJournal(ctx, brokers, journal)).LabelSet.ValueOf("content-type")
	to := func(message.Mappable) (pb.Journal, string, error) { return journal, contentType, nil }
	appends := client.NewAppendService(ctx, brokers)
	publisher := message.NewPublisher(appends, nil)

	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		var last *client.AsyncAppend
		if text, pending := strings.CutPrefix(input.Text(), "+"); pending {
			last = must(publisher.PublishUncommitted(to, &line{Text: text}))
		} else if text != "commit" {
			last = must(publisher.PublishCommitted(to, &line{Text: text}))
		} else {
			last = appends.StartAppend(pb.AppendRequest{Journal: journal}, nil)
			must(last.Writer().Write(must(publisher.BuildAckIntents())[0].Intent))
			must(0, last.Release())
		}
		must(0, last.Err())
	}
}

func read(ctx context.Context, brokers pb.RoutedJournalClient, journal pb.Journal) {
	messages := message.NewReadCommittedIter(
		client.NewRetryReader(ctx, brokers, pb.ReadRequest{Journal: journal}),
		func(*pb.JournalSpec) (message.Message, error) { return new(line), nil },
		message.NewSequencer(nil, nil, 2), // So small a ring makes it read transactions again.
	)
	for {
		next, err := messages.Next()
		if errors.Is(err, client.ErrOffsetNotYetAvailable) {
			return
		}
		if found := must(next, err).Message.(*line); message.GetFlags(found.ID) != message.Flag_ACK_TXN {
			fmt.Println(found.Text)
		}
	}
}

func main() {
	pb.RegisterGRPCDispatcher("local")
	ctx := pb.WithDispatchDefault(context.Background())
	var config mainboilerplate.ClientConfig
	config.Address, config.Cache.Size = pb.Endpoint(os.Args[2]), 8
	config.Cache.TTL = 1 << 40

	commands := map[string]func(context.Context, pb.RoutedJournalClient, pb.Journal){
		"publish": publish,
		"read":    read,
	}
	commands[os.Args[1]](ctx, config.MustRoutedJournalClient(ctx), pb.Journal(os.Args[3]))
}
