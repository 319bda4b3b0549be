package infralb

import (
	"context"

	"google.golang.org/protobuf/proto"

	pb "infralb.io/go/gen/infralb/v1"
)

// Record is what a caller keeps on the owner for one load balancer, such as JSON in an
// annotation. The zero value is that of a new owner.
type Record struct {
	// Namespace is where the Service is on the infra cluster.
	Namespace string `json:"namespace,omitzero"`
	// InfraID names that cluster, once the Service exists.
	InfraID string `json:"infraID,omitzero"`
	// CreateToken is set while an Ensure may still create the Service.
	CreateToken string `json:"createToken,omitzero"`
	// Published is the address to give to clients. Once set, it does not change.
	Published Address `json:"published,omitzero"`
}

// Address is one way to reach a load balancer.
type Address struct {
	Kind pb.AddressKind `json:"kind"`
	Host string         `json:"host"`
	Port int32          `json:"port"`
}

// Store writes the record and the caller's finalizer on the owner, in one write. It must fail if
// the owner has changed since the record was read or last stored: in Kubernetes, send the
// resourceVersion. That keeps a caller with a stale copy from creating a Service.
type Store func(context.Context, Record) error

// firstRecord is the record of an owner that has none. A Service that is already the owner's
// still knows its published address.
func firstRecord(owner *pb.Owner, found *pb.GetEndpointResponse) Record {
	balancer := found.GetLoadBalancer()
	record := Record{Namespace: balancer.GetRef().GetNamespace()}
	if balancer.GetState() == pb.State_STATE_ABSENT {
		record.CreateToken = found.GetCreateToken()
	} else if proto.Equal(balancer.GetRef().GetOwner(), owner) {
		record.Published = addressOf(balancer.GetPublishedAddress())
	}
	return record
}

// after is the record that follows from a reply. keepToken says that an earlier Ensure may
// still be under way.
func (r Record) after(reply *pb.EnsureLoadBalancerResponse, keepToken bool) Record {
	balancer := reply.GetLoadBalancer()
	if balancer.GetState() == pb.State_STATE_ABSENT {
		r.CreateToken = reply.GetCreateToken()
		return r
	}
	if !keepToken {
		r.CreateToken = ""
	}
	if id := balancer.GetInfraId(); id != "" {
		r.InfraID = id
	}
	if r.Published.Host == "" {
		r.Published = addressOf(balancer.GetPublishedAddress())
	}
	if r.Published.Host == "" && balancer.GetState() == pb.State_STATE_READY && len(balancer.GetAddresses()) > 0 {
		r.Published = addressOf(balancer.GetAddresses()[0])
	}
	return r
}

// locate returns a copy of ref in the recorded namespace, if there is one.
func (r Record) locate(ref *pb.LoadBalancerRef) *pb.LoadBalancerRef {
	ref = proto.CloneOf(ref)
	if ref != nil && r.Namespace != "" {
		ref.Namespace = r.Namespace
	}
	return ref
}

func addressOf(address *pb.Address) Address {
	return Address{address.GetKind(), address.GetEndpoint().GetHost(), address.GetEndpoint().GetPort()}
}

func (a Address) message() *pb.Address {
	if a.Host == "" {
		return nil
	}
	return &pb.Address{Kind: a.Kind, Endpoint: &pb.Endpoint{Host: a.Host, Port: a.Port}}
}
