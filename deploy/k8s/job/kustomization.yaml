# One run on a cluster of its own. It is apart from the server's files, since applying it starts it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: barca
resources:
  - rayjob.yaml
images:
  - name: barca-project
    newName: registry.example.com/barca-project
    newTag: "1"
