# `barca serve` on an autoscaling Ray cluster. docs/guide/cluster.md lists the Secrets to create first.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: barca
resources:
  - settings.yaml
  - volume.yaml
  - raycluster.yaml
  - service.yaml
  - networkpolicy.yaml
  # These two need the Prometheus Operator.
  - podmonitor.yaml
  - prometheusrule.yaml
images:
  - name: barca-project
    newName: registry.example.com/barca-project
    newTag: "1"
