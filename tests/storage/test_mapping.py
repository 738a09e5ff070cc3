from shardmill.storage.mapping import untouched_zeros


def test_no_two_calls_share_a_byte():
    sizes = [1, 4097, *[5_000_001] * 8, 20_000_000, 3]
    parts = list(map(untouched_zeros, sizes))
    assert list(map(len, parts)) == sizes
    for part in parts:
        assert not any([*part[:9], *part[-9:]]), "another has written here"
        part[:1] = part[-1:] = b"\1"
