# TransferQueue's defaults, for programs that load this file and merge their own options into it.
metrics:
  enabled: false
  port: 0
controller:
  sampler: SequentialSampler
  polling_mode: false
  zmq_info: null
backend:
  storage_backend: SimpleStorage
  SimpleStorage:
    total_storage_size: null
    num_data_storage_units: 2
    required_node_resource: null
    zmq_info: null
    ssd_offload:
      enabled: false
      path: null
