import random

from shardmill.storage.array_files import StoredArrays, array_name
from shardmill.storage.folder import Folder


def test_the_listing_has_each_array_under_its_own_name_and_no_other_file(tmp_path):
    rng, folder = random.Random(0), Folder(str(tmp_path))
    hashes = [rng.randbytes(32).hex() for _ in range(50)] + ["0" * 64, "f" * 64, "ab" + "0" * 62]
    sizes = {array_name(sha256, flat): rng.randrange(9) for sha256 in hashes for flat in rng.choice([[0], [1], [0, 1]])}
    strangers = ["arrays/notes.npy", f"arrays/zz/{'1' * 64}.npy", f"arrays/22/{'1' * 64}.npy"]
    for name, size in (sizes | dict.fromkeys(strangers, 1)).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(bytes(size))

    listing = StoredArrays(folder)
    assert dict(listing) == sizes
    asked = [array_name(sha256, flat) for sha256 in [*hashes, "1" * 64] for flat in (False, True)] + strangers
    assert [listing.get(name) for name in asked] == [sizes.get(name) for name in asked]
    assert set(listing.other_than(asked[::3])) == sizes.keys() - set(asked[::3])
    assert StoredArrays(Folder(str(tmp_path / "nowhere"))).get(asked[0]) is None
