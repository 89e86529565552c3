apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: barca
  labels:
    release: kube-prometheus-stack # its Helm release's name, which that chart's Prometheus selects by
spec:
  jobLabel: app.kubernetes.io/part-of # gives job="barca", which the alert rules name
  selector:
    matchLabels:
      app.kubernetes.io/part-of: barca
      app.kubernetes.io/component: server
  podMetricsEndpoints:
    - {port: barca-http, path: /metrics, interval: 30s}
