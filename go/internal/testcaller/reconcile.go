package main

import (
	"context"
	"encoding/json"
	"slices"
	"strconv"
	"time"

	pb "infralb.io/go/gen/infralb/v1"
	"infralb.io/go/infralb"
)

// mark is both the finalizer and the annotation that holds the record.
const mark = "example.net/load-balancer"

// reconcile returns when to come again, or zero. target is nil for an object that is gone.
func (c *controller) reconcile(ctx context.Context, name string, target *cluster) (time.Duration, error) {
	ref := &pb.LoadBalancerRef{
		Owner: &pb.Owner{Kind: "KubevirtCluster", Namespace: c.namespace, Name: name},
		Name:  name + "-lb",
	}
	if target == nil || !isOurs(target) {
		c.balancers.Forget(ref)
		return 0, nil
	}
	if secret := target.Spec.InfraClusterSecretRef; secret != nil {
		ref.KubeconfigSecret = &pb.SecretRef{Name: secret.Name}
	}
	var record infralb.Record
	if stored := target.Metadata.Annotations[mark]; stored != "" {
		if err := json.Unmarshal([]byte(stored), &record); err != nil {
			return 0, err
		}
	}
	if target.Metadata.DeletionTimestamp == "" {
		return c.ensure(ctx, target, ref, record)
	}
	reply, err := c.balancers.Delete(ctx, &pb.DeleteLoadBalancerRequest{Ref: ref}, record)
	if err != nil || reply.Outcome == pb.DeleteOutcome_DELETE_OUTCOME_DELETING {
		return reply.GetRetryAfter().AsDuration(), err
	}
	return 0, c.kube.patch(ctx, target, "", object{"finalizers": nil}, object{})
}

// isOurs is false for an object that is paused or being moved, or whose deletion is done.
func isOurs(target *cluster) bool {
	_, paused := target.Metadata.Annotations["cluster.x-k8s.io/paused"]
	_, moving := target.Metadata.Annotations["clusterctl.cluster.x-k8s.io/delete-for-move"]
	done := target.Metadata.DeletionTimestamp != "" && !slices.Contains(target.Metadata.Finalizers, mark)
	return !paused && !moving && !done
}

func (c *controller) ensure(
	ctx context.Context, target *cluster, ref *pb.LoadBalancerRef, record infralb.Record,
) (time.Duration, error) {
	spec := &pb.LoadBalancerSpec{Ports: []*pb.Port{{Port: 6443}}, Selector: map[string]string{"cluster": ref.Owner.Name}}
	if extra, err := strconv.ParseInt(target.Metadata.Annotations["infralb.io/extra-ports"], 10, 32); err == nil {
		spec.Ports = append(spec.Ports, &pb.Port{Port: int32(extra)})
	}
	request := &pb.EnsureLoadBalancerRequest{Ref: ref, Spec: spec}
	if endpoint := target.Spec.ControlPlaneEndpoint; endpoint.Host != "" {
		request.EndpointInUse = &pb.Endpoint{Host: endpoint.Host, Port: endpoint.Port}
	}
	store := func(ctx context.Context, next infralb.Record) error {
		record = next
		metadata := object{"finalizers": []string{mark}, "annotations": object{mark: string(must(json.Marshal(next)))}}
		return c.kube.patch(ctx, target, "", metadata, object{})
	}
	// A restored object can have its record and no finalizer.
	if record.Placement != "" && !slices.Contains(target.Metadata.Finalizers, mark) {
		if err := store(ctx, record); err != nil {
			return 0, err
		}
	}
	reply, err := c.balancers.Ensure(ctx, request, record, store)
	switch {
	case infralb.ReasonOf(err) == infralb.NameTaken:
		return 0, c.report(ctx, target, "False", "NameTaken")
	case infralb.ReasonOf(err) == infralb.OwnedElsewhere:
		return 0, c.report(ctx, target, "False", "OwnedElsewhere")
	case err != nil:
		return 0, err
	case slices.ContainsFunc(reply.LoadBalancer.Findings, func(f *pb.Finding) bool { return f.Reason == "ADDRESS_CHANGED" }):
		err = c.report(ctx, target, "False", "AddressChanged")
	case reply.LoadBalancer.State == pb.State_STATE_READY && record.Published.Host != "":
		err = c.publish(ctx, target, record.Published)
	}
	return reply.GetRetryAfter().AsDuration(), err
}

// publish leaves an endpoint that is set, since clients have it already.
func (c *controller) publish(ctx context.Context, target *cluster, address infralb.Address) error {
	if target.Spec.ControlPlaneEndpoint.Host == "" {
		spec := object{"controlPlaneEndpoint": object{"host": address.Host, "port": address.Port}}
		if err := c.kube.patch(ctx, target, "", object{}, object{"spec": spec}); err != nil {
			return err
		}
	}
	return c.report(ctx, target, "True", "Available")
}

func (c *controller) report(ctx context.Context, target *cluster, status, reason string) error {
	if shown := target.Status.Conditions; len(shown) > 0 && shown[0].Reason == reason {
		return nil
	}
	condition := object{
		"type": "LoadBalancerAvailable", "status": status, "reason": reason, "message": "",
		"lastTransitionTime": time.Now().UTC().Format(time.RFC3339),
	}
	patch := object{"status": object{"ready": status == "True", "conditions": []object{condition}}}
	return c.kube.patch(ctx, target, "/status", object{}, patch)
}
