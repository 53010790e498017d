"""``execute.py CONNECTION_FILE CODE`` runs code in a live kernel, and prints its results."""

import json
import sys

from jupyter_client import BlockingKernelClient


def results(connection_file: str, code: str) -> dict[str, object]:
    client = BlockingKernelClient()
    client.load_connection_file(connection_file)
    client.start_channels()
    client.wait_for_ready(timeout=60)
    messages: list[dict] = []
    reply = client.execute_interactive(code, output_hook=messages.append, timeout=120)
    client.stop_channels()
    shown = {}
    for place, each in enumerate(messages):
        if each["msg_type"] in ("display_data", "update_display_data"):
            display_id = each["content"].get("transient", {}).get("display_id", place)
            shown[display_id] = each["content"]["data"]
    return {"shown": list(shown.values()), **reply["content"]}


if __name__ == "__main__":
    json.dump(results(*sys.argv[1:]), sys.stdout)
