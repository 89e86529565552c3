apiVersion: v1
kind: Service
metadata:
  name: barca
spec:
  selector:
    app.kubernetes.io/part-of: barca
    app.kubernetes.io/component: server
  ports:
    - {name: http, port: 8274, targetPort: barca-http}
