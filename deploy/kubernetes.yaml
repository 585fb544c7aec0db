# Trains on four nodes of eight GPUs that share no disk.
# Set the image, the URLs, the secret and the resources for your cluster; see docs/guides/without-slurm.md.
apiVersion: v1
kind: Service
metadata:
  name: dinotrain
spec:
  clusterIP: None # gives each pod a name, such as dinotrain-0.dinotrain
  publishNotReadyAddresses: true
  selector:
    job-name: dinotrain
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dinotrain
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 20
  podReplacementPolicy: Failed # lets a pod finish its upload before it is replaced
  podFailurePolicy:
    rules:
      - action: Ignore # a preemption does not count as a failure
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      subdomain: dinotrain
      restartPolicy: Never
      terminationGracePeriodSeconds: 600
      containers:
        - name: train
          image: dinotrain
          command: [/opt/dinotrain/deploy/node.sh]
          args:
            - recipe=dinov3_vitl16
            - data.path=s3://bucket/shards
            - run.dir=s3://bucket/runs/vitl
          env:
            - {name: NODES, value: "4"}
            - {name: MASTER_ADDR, value: dinotrain-0.dinotrain}
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - {name: DINOTRAIN_CACHE, value: /scratch}
            - {name: TORCHINDUCTOR_CACHE_DIR, value: /scratch/compiled}
          envFrom:
            - secretRef:
                name: object-storage # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and perhaps AWS_ENDPOINT_URL
          resources:
            requests:
              cpu: 96 # for the eight ranks and their loader workers; a CPU limit would throttle them
              memory: 512Gi # this includes /dev/shm
              ephemeral-storage: 100Gi # /scratch, where checkpoints wait for their upload
            limits:
              memory: 512Gi
              nvidia.com/gpu: 8
              rdma/rdma_shared_device_a: 1 # use your cluster's name for the RDMA device, or NCCL falls back to TCP
          securityContext:
            capabilities:
              add: [IPC_LOCK] # RDMA pins memory
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: scratch, mountPath: /scratch}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
        - {name: scratch, emptyDir: {}}
