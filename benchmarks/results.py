"""Results that are saved incrementally, so that a partial run adds to an earlier one."""

import json
from pathlib import Path
from typing import Any


class Results:
    """``self.values[case][mode][implementation]``, kept in sync with a JSON file."""

    def __init__(self, stem: Path, machine: dict[str, Any]) -> None:
        self.path, self.machine = stem.with_suffix(".json"), machine
        self.path.parent.mkdir(parents=True, exist_ok=True)
        stored = json.loads(self.path.read_text()) if self.path.exists() else {"machine": machine}
        if stored["machine"] != machine:
            raise SystemExit(f"{self.path} is from {stored['machine']}: delete it, or give --out")
        self.values: dict[str, dict[str, dict[str, Any]]] = stored.get("results", {})

    def add_result(self, case: str, mode: str, implementation: str, result: dict[str, Any]) -> None:
        self.values.setdefault(case, {}).setdefault(mode, {})[implementation] = result
        self.path.write_text(
            json.dumps({"machine": self.machine, "results": self.values}, indent=1)
        )
        shown = [f"{k} {v:.4g}" if isinstance(v, float) else f"{k} {v}" for k, v in result.items()]
        print(f"{case}, {mode}, {implementation}: {', '.join(shown)}", flush=True)

    def get_results(self, case: str, mode: str) -> dict[str, dict[str, Any]]:
        return self.values.get(case, {}).get(mode, {})
