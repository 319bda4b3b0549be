apiVersion: v2
name: infralb
description: Load balancers for Kubernetes clusters that run as VMs under Cluster API
type: application
version: 0.2.0
appVersion: 0.2.0
