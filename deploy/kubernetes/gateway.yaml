# The gateways keep usage, files and batches on one volume, so that either can answer for them.
# That needs a ReadWriteMany storage class whose file locks work, such as NFS 4; name it below if it
# is not the default. Without one, set replicas to 1, the strategy to {type: Recreate}, and the
# access mode to ReadWriteOnce.
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: gateway-data}
spec:
  accessModes: [ReadWriteMany]
  # storageClassName: nfs
  resources: {requests: {storage: 100Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: gateway}
spec:
  replicas: 2
  strategy: {rollingUpdate: {maxUnavailable: 0}}
  selector: {matchLabels: {app: gateway}}
  template:
    metadata: {labels: {app: gateway}}
    spec:
      terminationGracePeriodSeconds: 120
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app: gateway}}
      containers:
        - name: gateway
          image: kvgate
          envFrom: [{configMapRef: {name: gateway}}]
          env:
            - name: KVGATE_API_KEY
              valueFrom: {secretKeyRef: {name: secrets, key: KVGATE_API_KEY}}
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 1, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 2, timeoutSeconds: 2}
          # The pod keeps serving while its address is removed from the Service.
          lifecycle: {preStop: {exec: {command: [sleep, "5"]}}}
          resources:
            requests: {cpu: "1", memory: 256Mi}
            limits: {memory: 4Gi}
          volumeMounts: [{name: data, mountPath: /data}]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      volumes: [{name: data, persistentVolumeClaim: {claimName: gateway-data}}]
---
apiVersion: v1
kind: Service
metadata: {name: gateway}
spec:
  selector: {app: gateway}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector: {matchLabels: {app: gateway}}
