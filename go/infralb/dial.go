package infralb

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/keepalive"

	pb "infralb.io/go/gen/infralb/v1"
)

// Config says how to reach the server.
type Config struct {
	// Server is a gRPC target, such as "infralb.infralb-system.svc:50051".
	Server string
	// CAFile has the PEM certificates that sign the server's. Empty means the system's.
	CAFile string
	// TokenFile has a ServiceAccount token for the audience "infralb". Empty sends none.
	TokenFile string
}

// Client is the generated client with its connection.
type Client struct {
	pb.LoadBalancerServiceClient
	conn *grpc.ClientConn
}

// Dial returns a client that uses TLS. It connects at the first call. Its requests carry
// min_server_version, so that a server before 0.2 refuses them.
func Dial(config Config, extra ...grpc.DialOption) (*Client, error) {
	tls := credentials.NewTLS(nil)
	if config.CAFile != "" {
		var err error
		if tls, err = credentials.NewClientTLSFromFile(config.CAFile, ""); err != nil {
			return nil, fmt.Errorf("cannot read the server's CA from %s: %w", config.CAFile, err)
		}
	}
	options := []grpc.DialOption{
		grpc.WithTransportCredentials(tls),
		grpc.WithDefaultServiceConfig(`{"loadBalancingConfig": [{"round_robin": {}}]}`),
		// Without pings, a watch on a stalled connection would stay silent for good.
		grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, Timeout: 5 * time.Second}),
		grpc.WithChainUnaryInterceptor(interceptCall),
		grpc.WithChainStreamInterceptor(interceptStream),
	}
	if config.TokenFile != "" {
		options = append(options, grpc.WithPerRPCCredentials(tokenFile(config.TokenFile)))
	}
	conn, err := grpc.NewClient(config.Server, append(options, extra...)...)
	if err != nil {
		return nil, err
	}
	return &Client{pb.NewLoadBalancerServiceClient(conn), conn}, nil
}

// Close ends the connection and its calls.
func (c *Client) Close() error { return c.conn.Close() }

// tokenFile is read for each call, because the kubelet rotates it.
type tokenFile string

func (path tokenFile) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	token, err := os.ReadFile(string(path))
	if err != nil {
		return nil, fmt.Errorf("cannot read the token for infralb: %w", err)
	}
	return map[string]string{"authorization": "Bearer " + strings.TrimSpace(string(token))}, nil
}

func (tokenFile) RequireTransportSecurity() bool { return true }
