# Written by deploy/generate from chart/templates/server.yaml.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: infralb-server, namespace: "infralb-system"}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: infralb, app.kubernetes.io/component: server}
---
apiVersion: v1
kind: Service
metadata: {name: infralb, namespace: "infralb-system"}
spec:
  selector: {app.kubernetes.io/name: infralb, app.kubernetes.io/component: server}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: infralb-server, namespace: "infralb-system"}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: infralb, app.kubernetes.io/component: server}
  template:
    metadata:
      labels: {app.kubernetes.io/name: infralb, app.kubernetes.io/component: server}
    spec:
      serviceAccountName: infralb-server
      # Kubernetes would set INFRALB_PORT, which is the variable of a flag.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: infralb
          image: "infralb:0.2.0"
          args:
            - serve
            - --listen=:50051
            - --auth=kubernetes
            - --tls-cert=/etc/infralb/tls.crt
            - --tls-key=/etc/infralb/tls.key
            - --metrics-listen=:8080
            - --log-format=json
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          resources:
            limits:
              memory: 1Gi
            requests:
              cpu: 20m
              memory: 64Mi
          volumeMounts:
            - {name: credentials, mountPath: /etc/infralb, readOnly: true}
      volumes:
        - name: credentials
          projected:
            sources:
              - secret:
                  name: infralb-tls
                  items:
                    - {key: tls.crt, path: tls.crt}
                    - {key: tls.key, path: tls.key}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: server}
