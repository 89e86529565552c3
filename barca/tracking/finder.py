"""Finding the project's modules where the planner found them, whatever `sys.path` says."""

from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location

Places = dict[str, tuple[str | None, str | None]]
"""By module name: its file, and a package's folder."""


class Finder:
    def __init__(self, places: Places) -> None:
        self._places = places

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        path, folder = self._places.get(name, (None, None))
        if path:
            return spec_from_file_location(
                name, path, submodule_search_locations=[folder] if folder else None
            )
        if folder:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [folder]
            return spec
        return None
