# One CPU server. docs/deployment.md says what to change for a GPU.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: brim
spec:
  replicas: 1
  selector:
    matchLabels: {app: brim}
  template:
    metadata:
      labels: {app: brim}
    spec:
      terminationGracePeriodSeconds: 45  # the pause below, then --shutdown-timeout
      automountServiceAccountToken: false
      containers:
        - name: brim
          image: brim  # built from the Dockerfile, and pushed where the cluster can pull it
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --gpu-memory-utilization=0.9  # of the memory limit below
            - --shutdown-timeout=30
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: brim, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: 2, memory: 2Gi}  # threads follow the one, and the budget the other
          startupProbe:  # the port is silent until the model can serve, download included
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 900
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # lets the Service stop sending before brim stops accepting
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: cache, mountPath: /root/.cache}
      volumes:
        - name: cache  # models and compiled kernels; a persistent volume spares the download
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: brim
spec:
  selector: {app: brim}
  ports:
    - {name: http, port: 8000, targetPort: http}
