apiVersion: v2
name: infralb
description: Load balancers for Kubernetes clusters that run as VMs under Cluster API
type: application
version: 0.1.0
appVersion: 0.1.0
