// Command testcaller is a small provider on top of package infralb, which the fault test drives.
// It has no resync, so a wake-up that the package loses shows as an object that never settles.
package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"flag"
	"log"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/resolver"
	"google.golang.org/grpc/resolver/manual"

	pb "infralb.io/go/gen/infralb/v1"
	"infralb.io/go/infralb"
)

type controller struct {
	namespace string
	kube      kube
	balancers *infralb.Reconciler
	// slots limits the reconciles that run at once.
	slots chan struct{}
	// objects maps a name to its *cluster, and wakeups to its worker's channel.
	objects, wakeups sync.Map
}

func main() {
	servers := flag.String("servers", "", "each replica's host and port, separated by commas")
	api := flag.String("api", "", "the management cluster's URL")
	apiCA := flag.String("api-ca", "", "a file with its CA")
	apiToken := flag.String("api-token-file", "", "a file with a token for it")
	namespace := flag.String("namespace", "", "the namespace of the KubevirtClusters")
	flag.Parse()

	var replicas resolver.State
	for server := range strings.SplitSeq(*servers, ",") {
		replicas.Addresses = append(replicas.Addresses, resolver.Address{Addr: server})
	}
	names := manual.NewBuilderWithScheme("replicas")
	names.InitialState(replicas)
	plain := grpc.WithTransportCredentials(insecure.NewCredentials())
	client := must(infralb.Dial(infralb.Config{Server: "replicas:///infralb"}, grpc.WithResolvers(names), plain))

	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(must(os.ReadFile(*apiCA)))
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}, ForceAttemptHTTP2: true}
	c := &controller{namespace: *namespace, slots: make(chan struct{}, 32), kube: kube{
		client: &http.Client{Transport: transport},
		url:    *api + "/apis/infrastructure.cluster.x-k8s.io/v1alpha1/namespaces/" + *namespace + "/kubevirtclusters",
		token:  string(must(os.ReadFile(*apiToken))),
	}}
	ctx := context.Background()
	c.balancers = infralb.NewReconciler(ctx, client, func(owner *pb.Owner) { c.wake(ctx, owner.Name) })
	log.Print("started")
	// It ends with its watch, and the test starts it again.
	log.Fatal(c.kube.watch(ctx, func(name string, now *cluster) {
		c.objects.Store(name, now)
		c.wake(ctx, name)
	}))
}

func (c *controller) wake(ctx context.Context, name string) {
	entry, running := c.wakeups.LoadOrStore(name, make(chan struct{}, 1))
	wakeup := entry.(chan struct{})
	if !running {
		go c.work(ctx, name, wakeup)
	}
	select {
	case wakeup <- struct{}{}:
	default:
	}
}

func (c *controller) work(ctx context.Context, name string, wakeup <-chan struct{}) {
	var due <-chan time.Time
	for {
		select {
		case <-wakeup:
		case <-due:
		}
		c.slots <- struct{}{}
		entry, _ := c.objects.Load(name)
		target := entry.(*cluster)
		if target != nil {
			target = new(*target)
		}
		after, err := c.reconcile(ctx, name, target)
		<-c.slots
		if err != nil {
			log.Printf("%s: %v", name, err)
			after = max(infralb.RetryDelay(err), time.Second)
		}
		due = nil
		if after > 0 {
			due = time.After(after)
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
