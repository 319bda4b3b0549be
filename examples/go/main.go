// Command provider calls infralb as a Cluster API provider would: it ensures a load balancer,
// waits for its endpoint and deletes it again.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"time"

	pb "infralb.io/go/gen/infralb/v1"
	"infralb.io/go/infralb"
)

func main() {
	var config infralb.Config
	flag.StringVar(&config.Server, "server", "infralb.infralb-system.svc:50051", "the server's host and port")
	flag.StringVar(&config.CAFile, "server-ca", "ca.crt", "the PEM certificates that sign the server's")
	flag.StringVar(&config.TokenFile, "token-file", "token", "a ServiceAccount token for the audience infralb")
	namespace := flag.String("namespace", "default", "the owner's namespace")
	name := flag.String("name", "example", "the name of the owner and of its load balancer")
	flag.Parse()

	client, err := infralb.Dial(config)
	check(err)
	defer client.Close()

	// A provider would put the owner in its work queue, and keep the record on the owner.
	ctx := context.Background()
	wakeup := make(chan struct{}, 1)
	balancers := infralb.NewReconciler(ctx, client, func(*pb.Owner) {
		select {
		case wakeup <- struct{}{}:
		default:
		}
	})
	var record infralb.Record
	store := func(_ context.Context, next infralb.Record) error { record = next; return nil }

	owner := &pb.Owner{Kind: "ExampleCluster", Namespace: *namespace, Name: *name}
	ref := &pb.LoadBalancerRef{Owner: owner, Name: *name, KubeconfigSecret: &pb.SecretRef{Name: "infra"}}
	spec := &pb.LoadBalancerSpec{
		Ports:    []*pb.Port{{Port: 6443}},
		Selector: map[string]string{"cluster.x-k8s.io/cluster-name": *name},
	}
	for {
		reply, err := balancers.Ensure(ctx, &pb.EnsureLoadBalancerRequest{Ref: ref, Spec: spec}, record, store)
		check(err)
		if record.Published.Host != "" {
			break
		}
		for _, finding := range reply.LoadBalancer.Findings {
			fmt.Printf("waiting: %s: %s %s\n", finding.Reason, finding.Message, finding.Remedy)
		}
		wait(wakeup, reply.RetryAfter.AsDuration())
	}
	fmt.Printf("endpoint: host %s, port %d\n", record.Published.Host, record.Published.Port)

	// Within half a minute of the creation, the outcome stays DELETING for the rest of that time.
	for {
		reply, err := balancers.Delete(ctx, &pb.DeleteLoadBalancerRequest{Ref: ref}, record)
		check(err)
		fmt.Println("outcome:", reply.Outcome)
		if reply.Outcome != pb.DeleteOutcome_DELETE_OUTCOME_DELETING {
			return
		}
		wait(wakeup, reply.RetryAfter.AsDuration())
	}
}

func wait(wakeup <-chan struct{}, retryAfter time.Duration) {
	var due <-chan time.Time
	if retryAfter > 0 {
		due = time.After(retryAfter)
	}
	select {
	case <-wakeup:
	case <-due:
	}
}

// check ends the program. A provider would show the error in a condition, and retry with backoff.
func check(err error) {
	if err != nil {
		log.Fatalf("reason %q: %v", infralb.ReasonOf(err), err)
	}
}
