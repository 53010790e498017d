"""Libraries that write from native code, or keep in memory what they will write later."""

import pytest


def test_hdf5_rows_and_attributes(train, shell):
    pytest.importorskip("h5py")
    setup = "import h5py; f = h5py.File('a', 'w'); rows = f.create_dataset('rows', 99, 'i')"
    train(setup, "rows[turn] = f.attrs['turn'] = turn\nif turn == 3: del f['rows']")
    assert (shell["f"]["rows"][:].sum(), shell["f"].attrs["turn"]) == (1, 1)


def test_a_video_has_the_frames_of_one_run(train, shell):
    cv2 = pytest.importorskip("cv2")
    setup = "import cv2; out = cv2.VideoWriter('a.avi', cv2.VideoWriter.fourcc(*'MJPG'), 5, (8, 8))"
    train(setup, "out.write(torch.zeros(8, 8, 3).byte().numpy())")
    shell["out"].release()
    assert cv2.VideoCapture("a.avi").get(cv2.CAP_PROP_FRAME_COUNT) == 1


def test_an_unknown_library_whose_classes_name_no_module(train, shell):
    pytest.importorskip("lmdb")
    lines = "with db.begin(write=True) as change: change.put(bytes([turn]), b'x')"
    train("import lmdb; db = lmdb.open('a')", lines, is_whole=False)
    assert shell["db"].stat()["entries"] == 1
