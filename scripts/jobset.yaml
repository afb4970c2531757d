# Trains on Kubernetes, with one pod and one process for each node of eight GPUs.
#
#   kubectl apply -f scripts/jobset.yaml
#
# This manifest has never run on a cluster. It is only checked against JobSet's schema, and needs a JobSet
# recent enough to have `onJobFailureMessagePatterns`.
#
# Set the image, which needs `yalm` with the extras `cuda13` and `gcs` or `s3`, the config and the bucket, and
# give the pods a service account that may write to it. The number of nodes stands in three places:
# `parallelism`, `completions` and `--processes`. Add what your cluster needs for RDMA.
#
# For a TPU slice on GKE, install the extra `tpu`. Ask for `google.com/tpu` in place of `nvidia.com/gpu`, with
# the chips of one host, and select the nodes by `cloud.google.com/gke-tpu-accelerator` and
# `cloud.google.com/gke-tpu-topology`. Make `parallelism` and `completions` the slice's number of hosts, and
# pass `--tpu-pod` in place of `--coordinator`, `--processes` and `--process-id`.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: yalm
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    maxRestarts: 5
    # A new pod would be refused while an old one is still saving.
    restartStrategy: BlockingRecreate
    rules:
      - name: preempted
        action: RestartJobSetAndIgnoreMaxRestarts
        onJobFailureReasons: [PodFailurePolicy]
        onJobFailureMessagePatterns: ["has condition DisruptionTarget", "with exit code 143 "]
      - name: final
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
      # Any other failure restarts the job, and counts towards maxRestarts.
  replicatedJobs:
    - name: trainer
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          parallelism: 4
          completions: 4
          backoffLimit: 0  # the processes can only start again together
          podFailurePolicy:
            rules:
              - action: FailJob
                onPodConditions:
                  - {type: DisruptionTarget, status: "True"}
              # It saved after SIGTERM, which the peers of a preempted pod do too.
              - action: FailJob
                onExitCodes: {containerName: yalm, operator: In, values: [143]}
              # Another try would not mend a mistake or too little memory (1, 2), divergence (3) or saves that
              # keep failing (6). 130 is Ctrl-C.
              - action: FailJob
                onExitCodes: {containerName: yalm, operator: In, values: [1, 2, 3, 6, 130]}
          template:
            spec:
              restartPolicy: Never
              # At least the grace that `yalm plan` gives. A spot node may allow less, whatever this says.
              terminationGracePeriodSeconds: 300
              # As PID 1, the trainer would ignore a SIGTERM that came before its first step.
              shareProcessNamespace: true
              containers:
                - name: yalm
                  image: YOUR_REGISTRY/yalm-jax
                  command: [yalm, train]
                  args:
                    - yalm-1.3b
                    - run_dir=gs://YOUR_BUCKET/runs/yalm-1.3b
                    - data.path=gs://YOUR_BUCKET/tokens
                    - --coordinator=$(JOBSET)-trainer-0-0.$(JOBSET):8476
                    - --processes=4
                    - --process-id=$(INDEX)
                  env:
                    - name: JOBSET
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['jobset.sigs.k8s.io/jobset-name']
                    - name: INDEX
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                    - name: JAX_COMPILATION_CACHE_DIR
                      value: gs://YOUR_BUCKET/cache
                  ports:
                    - containerPort: 8476
                  resources:
                    limits:
                      nvidia.com/gpu: "8"
                  volumeMounts:
                    - {name: shared-memory, mountPath: /dev/shm}
              volumes:
                - name: shared-memory  # NCCL needs more than a container's 64 MB
                  emptyDir: {medium: Memory}
