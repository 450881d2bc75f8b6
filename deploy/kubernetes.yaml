# kubectl create secret generic tokenloom --from-literal=api-key=KEY && kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tokenloom
spec:
  replicas: 1
  strategy:
    type: Recreate  # a rolling update would need a second card
  selector:
    matchLabels:
      app: tokenloom
  template:
    metadata:
      labels:
        app: tokenloom
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      terminationGracePeriodSeconds: 320  # above --shutdown-timeout
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: tokenloom
          image: registry.example.com/tokenloom:0.1.0  # your build of deploy/Dockerfile
          args: [Qwen/Qwen3-8B, --public-metrics, --log-format, json]
          env:
            - name: TOKENLOOM_API_KEY
              valueFrom:
                secretKeyRef:
                  name: tokenloom
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "4"
              memory: 16Gi
            limits:
              nvidia.com/gpu: 1
          startupProbe:  # the port opens once the model has been downloaded and loaded
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache  # a persistent volume here saves the download and the kernels' compilation at each start
          emptyDir: {}
        - name: shm  # NCCL's, with several cards
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: tokenloom
spec:
  selector:
    app: tokenloom
  ports:
    - name: http
      port: 8000
      targetPort: http
