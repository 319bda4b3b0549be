# Written by deploy/generate from chart/templates/controller.yaml.
apiVersion: apps/v1
kind: Deployment
metadata: {name: infralb-controller, namespace: "infralb-system"}
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: infralb, app.kubernetes.io/component: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: infralb, app.kubernetes.io/component: controller}
    spec:
      serviceAccountName: infralb-controller
      # Kubernetes would set INFRALB_PORT, which is the variable of a flag.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: infralb
          image: "infralb:0.2.0"
          args:
            - controller
            - --leader-elect
            - --server=https://infralb:50051
            - --server-ca=/etc/infralb/ca.crt
            - --token-file=/etc/infralb/token
            - --metrics-listen=:8080
            - --log-format=json
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          ports:
            - {name: metrics, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
          resources:
            limits:
              memory: 512Mi
            requests:
              cpu: 20m
              memory: 64Mi
          volumeMounts:
            - {name: credentials, mountPath: /etc/infralb, readOnly: true}
      volumes:
        - name: credentials
          projected:
            sources:
              - serviceAccountToken: {path: token, audience: infralb, expirationSeconds: 3600}
              - secret:
                  name: infralb-tls
                  items:
                    - {key: ca.crt, path: ca.crt}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: controller}
