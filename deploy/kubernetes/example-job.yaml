# torchrun on two nodes. What is marked "ndtrace" is all that a job needs in order to be traced.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      initContainers:  # ndtrace
        - name: ndtrace-agent
          image: ndtrace:0.1.0
          command: [cp, /usr/lib/ndtrace/libagent.so, /ndtrace/]
          volumeMounts:
            - {name: ndtrace-agent, mountPath: /ndtrace}
      containers:
        - name: train
          image: your-training-image
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - train.py
          resources:
            limits: {nvidia.com/gpu: 8}
          env:  # ndtrace
            - name: CUDA_INJECTION64_PATH
              value: /ndtrace/libagent.so
            - name: NVTX_INJECTION64_PATH
              value: /ndtrace/libagent.so
            - name: NDTRACE_JOB
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
            - name: NDTRACE_POD
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: ndtrace-agent, mountPath: /ndtrace, readOnly: true}  # ndtrace
            - {name: ndtrace-socket, mountPath: /run/ndtrace/agent, readOnly: true}  # ndtrace
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
        - name: ndtrace-agent  # ndtrace
          emptyDir: {}
        - name: ndtrace-socket  # ndtrace
          hostPath: {path: /run/ndtrace/agent, type: DirectoryOrCreate}
