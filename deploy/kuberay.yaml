# Tidings on a KubeRay cluster in three zones. Edit the lines marked EDIT; see docs/deploying.md.
# The Secret `tidings` must hold `secret`, and the store's AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tidings
spec:
  headGroupSpec:
    rayStartParams: {}
    template:
      spec:
        nodeSelector: {topology.kubernetes.io/zone: us-east-1a}  # EDIT
        terminationGracePeriodSeconds: 180
        securityContext: &security {fsGroup: 1000}
        volumes: &volumes
          - {name: node, emptyDir: {}}
          - {name: secret, secret: {secretName: tidings, items: [{key: secret, path: secret}]}}
        initContainers: &certify
          - name: certify
            image: tidings  # EDIT, as below.
            command: [tidings, auth, ray-tls, --dir, /node/tls, --host, $(POD), --host, $(HEAD)]
            volumeMounts: [{name: node, mountPath: /node}, {name: secret, mountPath: /secret}]
            env:
              - {name: TIDINGS_SECRET_FILE, value: /secret/secret}
              - {name: POD, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
              - {name: NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
              - {name: HEAD, value: tidings-head-svc.$(NAMESPACE).svc.cluster.local}
        containers:
          - &container
            name: ray
            image: tidings  # EDIT: where you pushed what the Dockerfile builds.
            resources: {limits: {cpu: "4", memory: 16Gi}, requests: {cpu: "4", memory: 16Gi}}
            volumeMounts: [{name: node, mountPath: /node}, {name: secret, mountPath: /secret}]
            envFrom: [{secretRef: {name: tidings}}]
            env:
              - {name: TIDINGS_NODE_STORE, value: "s3://my-bucket/tidings/"}  # EDIT
              - {name: TIDINGS_NODE_ETCD, value: "etcd-0.etcd:2379,etcd-1.etcd:2379,etcd-2.etcd:2379"}  # EDIT
              - {name: TIDINGS_NODE_DIR, value: /node/tidings}
              - {name: TIDINGS_NODE_SECRET_FILE, value: /secret/secret}
              - {name: TIDINGS_NODE_RAY_ADDRESS, value: auto}
              - {name: TIDINGS_NODE_REPLICAS, value: "2"}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN_PATH, value: /secret/secret}
              - {name: RAY_USE_TLS, value: "1"}
              - {name: RAY_TLS_SERVER_CERT, value: /node/tls/identity.pem}
              - {name: RAY_TLS_SERVER_KEY, value: /node/tls/identity.pem}
              - {name: RAY_TLS_CA_CERT, value: /node/tls/ca.pem}
              # So that a node outlives its head by 20 days, and brokers neither yield nor are culled.
              - {name: RAY_gcs_rpc_server_reconnect_timeout_s, value: "1728000"}
              - {name: RAY_worker_niceness, value: "0"}
              - {name: RAY_memory_monitor_refresh_ms, value: "0"}
            lifecycle:
              postStart: {exec: {command: [tidings, node, start, --head, --zone, a]}}
              preStop: &stop {exec: {command: [tidings, node, stop]}}
  workerGroupSpecs:
    - groupName: zone-b
      replicas: 1
      rayStartParams: {}
      template:
        spec:
          nodeSelector: {topology.kubernetes.io/zone: us-east-1b}  # EDIT
          terminationGracePeriodSeconds: 180
          securityContext: *security
          volumes: *volumes
          initContainers: *certify
          containers:
            - <<: *container
              lifecycle:
                postStart: {exec: {command: [tidings, node, start, --zone, b]}}
                preStop: *stop
    - groupName: zone-c
      replicas: 1
      rayStartParams: {}
      template:
        spec:
          nodeSelector: {topology.kubernetes.io/zone: us-east-1c}  # EDIT
          terminationGracePeriodSeconds: 180
          securityContext: *security
          volumes: *volumes
          initContainers: *certify
          containers:
            - <<: *container
              lifecycle:
                postStart: {exec: {command: [tidings, node, start, --zone, c]}}
                preStop: *stop
