package infralb

import (
	"context"
	"encoding/json"
	"slices"

	pb "infralb.io/go/gen/infralb/v1"
)

// Record is what a caller keeps on the owner for one load balancer, such as JSON in an
// annotation. The zero value is that of a new owner.
type Record struct {
	// Placement is opaque: only the server reads it.
	Placement string `json:"placement"`
	// Published is the address to give to clients. Use it only after an Ensure has succeeded: until
	// then, a record that was copied from another owner has that owner's.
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

// UnmarshalJSON also reads a record from before 0.2, which has no placement. Its whole text
// becomes the placement, for the server to migrate.
func (r *Record) UnmarshalJSON(text []byte) error {
	var keys map[string]json.RawMessage
	if err := json.Unmarshal(text, &keys); err != nil {
		return err
	}
	if len(keys) > 0 && keys["placement"] == nil {
		r.Placement = string(text)
	}
	type plain Record
	return json.Unmarshal(text, (*plain)(r))
}

// after is the record that follows from a reply.
func (r Record) after(reply *pb.EnsureLoadBalancerResponse) Record {
	balancer := reply.GetLoadBalancer()
	r.Placement = balancer.GetPlacement()
	address := balancer.GetPublishedAddress()
	published := Address{address.GetKind(), address.GetEndpoint().GetHost(), address.GetEndpoint().GetPort()}
	changed := slices.ContainsFunc(balancer.GetFindings(), func(finding *pb.Finding) bool {
		return finding.GetReason() == "ADDRESS_CHANGED"
	})
	if isDeferred(reply) {
		// An address that the placement does not remember came with a copy of another owner's record.
		if published.Host != r.Published.Host {
			r.Published = Address{}
		}
	} else if balancer.GetState() == pb.State_STATE_READY && !changed && published.Host != "" {
		r.Published = published
	}
	return r
}

func isDeferred(reply *pb.EnsureLoadBalancerResponse) bool {
	return reply.GetOutcome() == pb.EnsureOutcome_ENSURE_OUTCOME_DEFERRED
}
