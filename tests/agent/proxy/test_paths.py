from pathlib import PurePosixPath

from hypothesis import given
from hypothesis import strategies as st

from patchloop.agent.proxy.paths import PathMap


@given(st.lists(st.sampled_from(["a", "ab", "b", "ü x"]), max_size=4))
def test_longest_whole_component_prefix_is_mapped_and_round_trips(components):
    path_map = PathMap({"/no-host/a": "/one", "/no-host/a/b": "/two"})
    host_path = str(PurePosixPath("/no-host", *components))
    match components:
        case ["a", "b", *rest]:
            expected_path = str(PurePosixPath("/two", *rest))
        case ["a", *rest]:
            expected_path = str(PurePosixPath("/one", *rest))
        case _:
            expected_path = host_path
    assert path_map.to_server_path(host_path) == expected_path
    assert path_map.to_host_path(expected_path) == host_path
