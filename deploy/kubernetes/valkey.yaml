# The ledger. Leave this file out if you have a Redis or Valkey with the same settings.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: loopfuse-valkey
spec:
  serviceName: loopfuse-valkey
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: loopfuse-valkey}
  template:
    metadata:
      labels: {app.kubernetes.io/name: loopfuse-valkey}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 999, fsGroup: 999}
      containers:
        - name: valkey
          image: valkey/valkey:8
          args: [valkey-server, --appendonly, "yes", --appendfsync, always, --maxmemory-policy, noeviction]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            exec:
              command: [valkey-cli, ping]
            periodSeconds: 2
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          volumeMounts:
            - {name: ledger, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: ledger
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: loopfuse-valkey
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: loopfuse-valkey}
  ports:
    - {name: redis, port: 6379}
---
# It has no password, and an agent that reached it could erase its own spend.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: loopfuse-valkey
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: loopfuse-valkey}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: loopfuse}
