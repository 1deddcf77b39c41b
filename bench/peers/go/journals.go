package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"time"

	"go.gazette.dev/core/broker/client"
	pb "go.gazette.dev/core/broker/protocol"
	"go.gazette.dev/core/labels"
)

const poll = 10 * time.Millisecond

func specOf(name string) *pb.JournalSpec {
	spec := &pb.JournalSpec{
		Name:        pb.Journal(name),
		Replication: 3,
		LabelSet:    pb.MustLabelSet(labels.ContentType, labels.ContentType_JSONLines),
		Fragment: pb.JournalSpec_Fragment{
			Length:           64 << 20,
			CompressionCodec: pb.CompressionCodec(pb.CompressionCodec_value[job.Codec]),
			Stores:           []pb.FragmentStore{pb.FragmentStore(job.Store)},
			RefreshInterval:  time.Second, // Until it lists a file, a broker serves its own copy.
		},
	}
	if job.Width > 1 {
		spec.Fragment.RefreshInterval = 5 * time.Minute
	}
	return spec
}

func apply(spec *pb.JournalSpec) {
	change := pb.ApplyRequest_Change{Upsert: spec, ExpectModRevision: -1}
	must(client.ApplyJournals(ctx, brokers, &pb.ApplyRequest{Changes: []pb.ApplyRequest_Change{change}}))
}

// create returns once the journal takes appends.
func create(spec *pb.JournalSpec) pb.Journal {
	apply(spec)
	insist(string(spec.Name), brokers, func(ctx context.Context) error {
		return client.NewAppender(ctx, brokers, pb.AppendRequest{Journal: spec.Name}).Close()
	})
	return spec.Name
}

// insist retries sooner than Gazette's client, whose pauses would be added to a fail-over.
// The harness bounds the whole run.
func insist(item string, router pb.DispatchRouter, attempt func(context.Context) error) {
	for {
		limited, cancel := context.WithTimeout(ctx, time.Second)
		err := attempt(limited)
		cancel()
		if err == nil {
			return
		}
		fmt.Fprintln(os.Stderr, "trying again:", err)
		router.UpdateRoute(item, nil)
		time.Sleep(5 * poll)
	}
}

// send makes one chunk of the content. Gazette's helpers would cut it into slower ones of 32 KiB.
func send(ctx context.Context, request pb.AppendRequest, content []byte) (*pb.Fragment, error) {
	appender := client.NewAppender(ctx, brokers, request)
	_, err := appender.Write(content)
	if err == nil {
		err = appender.Close()
	}
	return appender.Response.Commit, err
}

func write(journal pb.Journal, content []byte) int64 {
	return must(send(ctx, pb.AppendRequest{Journal: journal}, content)).End
}

// flush returns once the store holds all of the journal. Gazette has no call for that, but any
// append closes a fragment that is longer than its spec allows.
func flush(journal pb.Journal) {
	spec := specOf(string(journal))
	spec.Fragment.Length = 1024
	apply(spec)
	for stored(journal) < write(journal, nil) {
		time.Sleep(poll)
	}
}

// stored is the offset up to which the store's files leave no gap.
func stored(journal pb.Journal) (through int64) {
	files, _ := os.ReadDir(filepath.Join(job.Root, string(journal)))
	for _, file := range files {
		fragment, err := pb.ParseFragmentFromRelativePath(journal, file.Name())
		if err == nil && fragment.Begin <= through {
			through = max(through, fragment.End)
		}
	}
	return through
}

func reader(journal pb.Journal, end int64) *client.RetryReader {
	return client.NewRetryReader(ctx, brokers, pb.ReadRequest{Journal: journal, Block: true, EndOffset: end})
}

func whole(journal pb.Journal) *client.RetryReader { return reader(journal, write(journal, nil)) }

func readBack(journals ...pb.Journal) *digest {
	found := new(digest)
	for _, journal := range journals {
		must(io.Copy(found, whole(journal)))
	}
	return found
}
