package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
)

// cluster is the part of a KubevirtCluster that this program reads.
type cluster struct {
	Metadata struct {
		Name, ResourceVersion, DeletionTimestamp string
		Annotations                              map[string]string
		Finalizers                               []string
	}
	Spec struct {
		InfraClusterSecretRef *struct{ Name string }
		ControlPlaneEndpoint  struct {
			Host string
			Port int32
		}
	}
	Status struct {
		Conditions []struct{ Reason string }
	}
}

type object = map[string]any

// kube reaches the KubevirtClusters of one namespace.
type kube struct {
	client     *http.Client
	url, token string
}

func (k kube) send(ctx context.Context, method, path string, body []byte) (io.ReadCloser, error) {
	request, err := http.NewRequestWithContext(ctx, method, k.url+path, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("Authorization", "Bearer "+k.token)
	request.Header.Set("Content-Type", "application/merge-patch+json")
	reply, err := k.client.Do(request)
	if err != nil {
		return nil, err
	}
	if reply.StatusCode != http.StatusOK {
		reply.Body.Close()
		return nil, fmt.Errorf("%s %s: %s", method, path, reply.Status)
	}
	return reply.Body, nil
}

// patch fails if the object has changed since it was read, and otherwise updates the copy.
func (k kube) patch(ctx context.Context, target *cluster, subresource string, metadata, patch object) error {
	metadata["resourceVersion"] = target.Metadata.ResourceVersion
	patch["metadata"] = metadata
	text, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	body, err := k.send(ctx, http.MethodPatch, "/"+target.Metadata.Name+subresource, text)
	if err != nil {
		return err
	}
	defer body.Close()
	*target = cluster{}
	return json.NewDecoder(body).Decode(target)
}

// watch reports each object and then each change, until the stream ends.
func (k kube) watch(ctx context.Context, changed func(name string, now *cluster)) error {
	// Without a resourceVersion, a quiet API server on etcd 3.4 waits for its cache in vain.
	body, err := k.send(ctx, http.MethodGet, "?watch=true&resourceVersion=0", nil)
	if err != nil {
		return err
	}
	defer body.Close()
	for events := json.NewDecoder(body); ; {
		var event struct {
			Type   string
			Object cluster
		}
		if err := events.Decode(&event); err != nil {
			return err
		}
		if event.Type == "DELETED" {
			changed(event.Object.Metadata.Name, nil)
		} else {
			changed(event.Object.Metadata.Name, &event.Object)
		}
	}
}
