# The ledger, the queue and the cached results. LMDB needs a block device, not a network filesystem.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: barca-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
