// Command provider calls infralb as a Cluster API provider would: it ensures a load balancer,
// waits for its endpoint and deletes it again.
package main

//go:generate buf generate

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"strings"
	"time"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	pb "example.com/provider/gen/infralb/v1"
)

// tokenFile is read for each call, because the kubelet rotates it.
type tokenFile string

func (path tokenFile) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	token, err := os.ReadFile(string(path))
	if err != nil {
		return nil, err
	}
	return map[string]string{"authorization": "Bearer " + strings.TrimSpace(string(token))}, nil
}

func (tokenFile) RequireTransportSecurity() bool { return true }

// reason is what a program branches on. It is empty unless infralb itself refused.
func reason(err error) string {
	for _, detail := range status.Convert(err).Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "infralb.io" {
			return info.Reason
		}
	}
	return ""
}

func main() {
	server := flag.String("server", "infralb.infralb-system.svc:50051", "the server's host and port")
	ca := flag.String("server-ca", "ca.crt", "the PEM certificates that sign the server's")
	token := flag.String("token-file", "token", "a ServiceAccount token for the audience infralb")
	namespace := flag.String("namespace", "default", "the owner's namespace")
	name := flag.String("name", "example", "the name of the owner and of its load balancer")
	flag.Parse()

	tls, err := credentials.NewClientTLSFromFile(*ca, "")
	if err != nil {
		log.Fatal(err)
	}
	conn, err := grpc.NewClient(*server, grpc.WithTransportCredentials(tls), grpc.WithPerRPCCredentials(tokenFile(*token)))
	if err != nil {
		log.Fatal(err)
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	defer cancel()

	ref := &pb.LoadBalancerRef{
		Owner:            &pb.Owner{Kind: "ExampleCluster", Namespace: *namespace, Name: *name},
		Name:             *name,
		KubeconfigSecret: &pb.SecretRef{Name: "infra"},
	}
	if err := run(ctx, pb.NewLoadBalancerServiceClient(conn), ref); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, client pb.LoadBalancerServiceClient, ref *pb.LoadBalancerRef) error {
	ensure := &pb.EnsureLoadBalancerRequest{Ref: ref, Spec: &pb.LoadBalancerSpec{
		Ports:    []*pb.Port{{Port: 6443}},
		Selector: map[string]string{"cluster.x-k8s.io/cluster-name": ref.Name},
	}}
	_, err := client.EnsureLoadBalancer(ctx, ensure)
	if reason(err) == "NAME_TAKEN" {
		fmt.Println("taken:", status.Convert(err).Message())
		ref.Name += "-" + ref.Owner.Namespace
		_, err = client.EnsureLoadBalancer(ctx, ensure)
	}
	if err != nil {
		return err
	}

	endpoint, err := awaitEndpoint(ctx, client, ref)
	for status.Code(err) == codes.Unavailable {
		time.Sleep(time.Second)
		endpoint, err = awaitEndpoint(ctx, client, ref)
	}
	if err != nil {
		return err
	}
	fmt.Println("endpoint:", net.JoinHostPort(endpoint.Host, fmt.Sprint(endpoint.Port)))

	deleted, err := client.DeleteLoadBalancer(ctx, &pb.DeleteLoadBalancerRequest{Ref: ref, Wait: durationpb.New(time.Minute)})
	if err != nil {
		return err
	}
	fmt.Println("outcome:", deleted.Outcome)
	return nil
}

// awaitEndpoint prints each cause on the way. A provider would put it in a condition.
func awaitEndpoint(ctx context.Context, client pb.LoadBalancerServiceClient, ref *pb.LoadBalancerRef) (*pb.Endpoint, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	stream, err := client.WatchEndpoint(ctx, &pb.WatchEndpointRequest{Ref: ref})
	if err != nil {
		return nil, err
	}
	for {
		update, err := stream.Recv()
		if err != nil {
			return nil, err
		}
		if update.LoadBalancer.State == pb.State_STATE_READY {
			return update.LoadBalancer.Endpoint, nil
		}
		for _, finding := range update.LoadBalancer.Findings {
			fmt.Printf("waiting: %s: %s %s\n", finding.Reason, finding.Message, finding.Remedy)
		}
	}
}
