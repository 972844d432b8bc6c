"""A cloud for Ray's autoscaler. Each instance is a file of tags, named for the host that the test then starts."""

import json
from pathlib import Path

from ray.autoscaler import tags
from ray.autoscaler.node_provider import NodeProvider


class Provider(NodeProvider):
    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._directory = Path(provider_config["directory"])

    def non_terminated_nodes(self, tag_filters):
        ids = [path.stem for path in self._directory.glob("*.up")]
        return [id for id in ids if tag_filters.items() <= self.node_tags(id).items()]

    def is_running(self, node_id):
        return (self._directory / f"{node_id}.up").exists()

    def is_terminated(self, node_id):
        return not self.is_running(node_id)

    def node_tags(self, node_id):
        return json.loads((self._directory / node_id).read_text())

    def internal_ip(self, node_id):
        return self.provider_config["ips"][int(node_id)]

    external_ip = internal_ip

    def create_node(self, node_config, node_tags, count):
        ready = {tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE}
        (self._directory / str(node_config["number"])).write_text(json.dumps(node_tags | ready))
        (self._directory / f"{node_config['number']}.up").touch()

    def terminate_node(self, node_id):
        (self._directory / f"{node_id}.up").unlink(missing_ok=True)
