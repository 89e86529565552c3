# For the server and for jobs, which must agree on the environment and the store.
apiVersion: v1
kind: ConfigMap
metadata:
  name: barca-settings
data:
  BARCA_ENV: prod
  BARCA_REMOTE_URI: s3://example-bucket/barca
  BARCA_CACHE_MAX_SIZE: 70%
  BARCA_CLUSTER_PORTS: 8300-8331 # on the head, one for each run in progress
  BARCA_CLUSTER_CPU_RESOURCE: cpu_node # steps without gpus= run only on worker groups that have it
