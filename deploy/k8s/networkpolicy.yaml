# Ray's ports are open to Barca's own pods and to KubeRay. Outgoing traffic is not limited.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: barca-ray
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: barca}
  policyTypes: [Ingress]
  ingress:
    # Any port, since Ray picks its own at random. A narrower rule must also admit BARCA_CLUSTER_PORTS.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/part-of: barca}
    - from: # the operator asks a job's dashboard how the job is doing
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265}
---
# The server is open to the namespaces with this label: Prometheus's, and an ingress controller's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: barca-server
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: barca
      app.kubernetes.io/component: server
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {barca-client: "true"}
      ports:
        - {port: 8274}
