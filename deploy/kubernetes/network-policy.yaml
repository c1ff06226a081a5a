# Anyone may reach the gateways, which check the key. Only the gateways may reach the other pods.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: behind-the-gateway}
spec:
  podSelector:
    matchExpressions: [{key: app, operator: In, values: [workers, redis]}]
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: gateway}}}]
