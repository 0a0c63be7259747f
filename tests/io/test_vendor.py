import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest

import stgp


def gzip_all(folder):
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        path.with_name(path.name + ".gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()


def geo(run, folder, prefix, matrix="h5"):
    run.images(folder, prefix)
    run.positions().to_csv(folder / f"{prefix}tissue_positions_list.csv", index=False, header=False)
    if matrix == "h5":
        run.h5(folder / f"{prefix}filtered_feature_bc_matrix.h5")
    else:
        run.mtx(folder, 6 if "filtered" in matrix else 8, prefix + matrix)


@pytest.mark.parametrize("given", ["", "outs", "outs/filtered_feature_bc_matrix.h5", "outs/spatial", ".."])
@pytest.mark.parametrize("name", ["brain", "brain_spatial"])
def test_any_path_to_a_run(run, tmp_path, given, name):
    run.visium(tmp_path / name / "outs")
    run.h5(tmp_path / name / "outs" / "raw_feature_bc_matrix.h5", 8)
    adata = stgp.read(tmp_path / name / given)
    run.check(adata)
    np.testing.assert_array_equal(adata.obs["array_row"], np.arange(6) // 3)
    np.testing.assert_array_equal(adata.obsm["protein"]["CD4"], run.counts[:6, 5])
    assert given == ".." or list(adata.uns["spatial"]) == [name]


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("kind", ["filtered", "raw"])
@pytest.mark.parametrize("form", ["h5", "mtx"])
def test_matrices(run, tmp_path, form, kind, gzipped):
    folder = run.visium(tmp_path / "a_spatial")
    (folder / "filtered_feature_bc_matrix.h5").unlink()
    name = f"{kind}_feature_bc_matrix" + ".h5" * (form == "h5")
    getattr(run, form)(folder / name, 6 if kind == "filtered" else 8)
    if gzipped:
        gzip_all(folder)
    run.check(stgp.read(folder))
    run.check(stgp.read(next(folder.glob(f"{name}*"))))


@pytest.mark.parametrize("matrix", ["h5", "", "filtered_feature_bc_matrix_"])
def test_as_geo_serves_it(make_run, tmp_path, matrix):
    first, second = make_run(1), make_run(2)
    geo(first, tmp_path, "GSM1_A1_", matrix)
    gzip_all(tmp_path)
    first.check(stgp.read(tmp_path))
    geo(second, tmp_path, "GSM1_A1_b_", matrix)
    with pytest.raises(ValueError, match=r"2 runs: GSM1_A1_.*, GSM1_A1_b_"):
        stgp.read(tmp_path)
    adata = stgp.read(next(tmp_path.glob("GSM1_A1_b_*matrix.[hm]*")))
    second.check(adata)
    assert list(adata.uns["spatial"]) == ["GSM1_A1_b"]


def test_prefixed_matrix_with_plain_spatial_folder(run, tmp_path):
    run.visium(tmp_path)
    (tmp_path / "filtered_feature_bc_matrix.h5").rename(tmp_path / "V1_Brain_filtered_feature_bc_matrix.h5")
    (tmp_path / "._V1_Brain_filtered_feature_bc_matrix.h5").write_bytes(b"left by macOS")
    run.check(stgp.read(tmp_path))


def test_positions_of_another_sample_are_never_used(run, tmp_path):
    run.h5(tmp_path / "A1_filtered_feature_bc_matrix.h5")
    run.positions().to_csv(tmp_path / "B1_tissue_positions.csv", index=False)
    with pytest.raises(FileNotFoundError, match="no positions"):
        stgp.read(tmp_path)


def test_folder_of_runs_is_refused_listing_them(run, tmp_path):
    run.visium(tmp_path / "one" / "outs")
    run.visium(tmp_path / "two")
    with pytest.raises(ValueError, match="2 runs: one, two"):
        stgp.read(tmp_path)


@pytest.mark.parametrize("name", ["tissue_positions.csv", "tissue_positions_list.csv"])
@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize(
    "style", [{}, {"lineterminator": "\r\n"}, {"encoding": "utf-8-sig"}, {"sep": ";", "decimal": ","}, {"quoting": 1}]
)
def test_positions_as_spreadsheets_save_them(run, tmp_path, name, header, style):
    run.h5(tmp_path / "filtered_feature_bc_matrix.h5")
    (tmp_path / "spatial").mkdir()
    run.positions().to_csv(tmp_path / "spatial" / name, index=False, header=header, **style)
    run.check(stgp.read(tmp_path))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t[t.barcode != "ACBT-1"], r"1 of the 6 spots .*'ACBT-1'.* no position"),
        (lambda t: pd.concat([t, t[:1]]), "line 10: 'ACDT-1' has a position already"),
        (lambda t: t.assign(pxl_col_in_fullres=np.nan), "column 'pxl_col_in_fullres': the number is missing"),
        (lambda t: t.set_axis([*t.columns[:4], "x", "y"], axis=1), "needs a header row with"),
    ],
)
def test_bad_positions(run, tmp_path, change, message):
    change(run.positions()).to_csv(run.visium(tmp_path) / "spatial" / "tissue_positions.csv", index=False)
    with pytest.raises(ValueError, match=message) as error:
        stgp.read(tmp_path)
    assert "tissue_positions.csv" in str(error.value)


@pytest.mark.parametrize("kept", [0, 0.6])
@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize(
    "name",
    ["*.h5", "matrix.mtx", "barcodes.tsv", "features.tsv", "tissue_positions.csv", "*.json", "tissue_hires_image.png"],
)
def test_truncated_file_is_named(run, tmp_path, name, gzipped, kept):
    run.visium(tmp_path)
    if name != "*.h5":
        (tmp_path / "filtered_feature_bc_matrix.h5").unlink()
        run.mtx(tmp_path / "filtered_feature_bc_matrix")
    if gzipped:
        gzip_all(tmp_path)
    path = next(tmp_path.rglob(name + "*"))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(ValueError, match=path.name):
        stgp.read(tmp_path)


def test_missing_things(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere does not exist"):
        stgp.read(tmp_path / "nowhere")
    (tmp_path / "outs.tar.gz").touch()
    with pytest.raises(FileNotFoundError, match=r"no Visium or Xenium counts.*Unpack outs\.tar\.gz"):
        stgp.read(tmp_path)


def test_visium_hd_bins(make_run, tmp_path):
    runs = {size: make_run(size) for size in (2, 8, 16)}
    bins = {size: tmp_path / "hd" / "outs" / "binned_outputs" / f"square_{size:03d}um" for size in runs}
    runs[2].images(tmp_path / "hd" / "outs" / "spatial")
    for size, run in runs.items():
        run.h5(bins[size] / "filtered_feature_bc_matrix.h5")
        run.images(bins[size] / "spatial", sizes=())
        (bins[size] / "spatial" / "tissue_hires_image.png").symlink_to("gone.png")
        run.positions().to_parquet(bins[size] / "spatial" / "tissue_positions.parquet", index=False)
    adata = stgp.read(tmp_path / "hd")
    runs[8].check(adata)
    assert adata.uns["spatial"]["hd"]["images"]["hires"].shape == (100, 100, 3)
    runs[16].check(stgp.read(tmp_path / "hd", bin_size=16))
    runs[2].check(stgp.read(bins[2]))
    with pytest.raises(ValueError, match="no bins of 16 µm"):
        stgp.read(bins[2], bin_size=16)
    shutil.rmtree(bins[8])
    with pytest.raises(ValueError, match="from: 2, 16"):
        stgp.read(tmp_path / "hd")
    shutil.rmtree(bins[16])
    runs[2].check(stgp.read(tmp_path / "hd"))


def test_visium_hd_segmented_cells(make_run, tmp_path):
    run = make_run(barcodes=[f"cellid_{k:09d}-1" for k in range(1, 9)])
    folder = tmp_path / "outs" / "segmented_outputs"
    run.h5(folder / "filtered_feature_cell_matrix.h5")
    square = np.array([[-2, -2], [2, -2], [2, 2], [-2, 2], [-2, -2]])
    cells = [
        {"properties": {"cell_id": k + 1}, "geometry": {"type": "Polygon", "coordinates": [(xy + square).tolist()]}}
        for k, xy in enumerate(run.xy)
    ]
    (folder / "cell_segmentations.geojson").write_text(json.dumps({"features": cells[::-1]}))
    run.check(stgp.read(folder))


def test_aggregated_runs(make_run, tmp_path):
    run = make_run(barcodes=[f"AC{letter}T-{k}" for letter in "ABCD" for k in (1, 2)])
    run.h5(tmp_path / "filtered_feature_bc_matrix.h5")
    run.positions().to_csv(tmp_path / "aggr_tissue_positions.csv", index=False)
    (tmp_path / "aggregation.csv").write_text("library_id,molecule_h5\nLV,a.h5\nLB,b.h5\n")
    for library in ("LV", "LB"):
        run.images(tmp_path / "spatial" / library)
    adata = stgp.read(tmp_path)
    run.check(adata)
    assert list(adata.obs["library_id"]) == ["LV", "LB"] * 3
    assert [set(entry["images"]) for entry in adata.uns["spatial"].values()] == [{"hires", "lowres"}] * 2


@pytest.mark.parametrize("matrix", ["h5", "mtx"])
@pytest.mark.parametrize("table", ["parquet", "csv.gz"])
@pytest.mark.parametrize("ids", [int, bytes, str])
def test_xenium(make_run, tmp_path, ids, table, matrix):
    run = make_run(barcodes=list(range(7, 15))) if ids is int else make_run()
    run.kinds = (*run.kinds[:5], "Protein Expression")
    if matrix == "h5":
        run.h5(tmp_path / "cell_feature_matrix.h5", protein_scaling_factor=10)
    else:
        run.mtx(tmp_path / "cell_feature_matrix")
    names = [name.encode() for name in run.barcodes] if (ids, table) == (bytes, "parquet") else run.barcodes
    cells = pd.DataFrame({"cell_id": names, "x_centroid": run.xy[:, 0], "y_centroid": run.xy[:, 1]})
    cells = cells.assign(cell_area=np.arange(8) + 0.5, nucleus_area=[np.nan, *range(7)])[::-1]
    (cells.to_parquet if table == "parquet" else cells.to_csv)(tmp_path / f"cells.{table}", index=False)
    adata = stgp.read(tmp_path)
    run.check(adata)
    np.testing.assert_array_equal(adata.obs["cell_area"], np.arange(6) + 0.5)
    np.testing.assert_array_equal(adata.obs["nucleus_area"], [np.nan, *range(5)])
    np.testing.assert_allclose(adata.obsm["protein"]["CD4"], run.counts[:6, 5] / (10 if matrix == "h5" else 1), 1e-6)
    adata.write_h5ad(tmp_path / "saved.h5ad")
    run.check(stgp.read(tmp_path / "saved.h5ad"))


@pytest.mark.parametrize(("sizes", "scale"), [(("hires", "lowres"), 0.02), (("lowres",), 0.01), ((), 0.02)])
def test_squidpy_draws_spots_at_their_place_on_the_image(run, tmp_path, sizes, scale, sq):
    import matplotlib.pyplot as plt

    adata = stgp.read(run.visium(tmp_path, sizes))
    ax = sq.pl.spatial_scatter(adata, color="MBP", img=bool(sizes), return_ax=True)
    drawn = np.array([path.get_extents().get_points().mean(0) for path in ax.collections[0].get_paths()])
    np.testing.assert_allclose(np.sort(drawn, axis=0), np.sort(run.xy[:6] * scale, axis=0), atol=1e-3)
    assert [image.get_array().shape[0] for image in ax.images] == [5000 * scale] * bool(sizes)
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "file", "columns"),
    [
        ("visium_v3_full", (2898, 19465), "spatial/tissue_positions.csv", [5, 4]),
        ("visium_v1_h5", (100, 100), "spatial/tissue_positions_list.csv", [5, 4]),
        ("visium_v2_mtx", (12, 5), "spatial/tissue_positions.csv", [5, 4]),
        ("visium_hd", (10, 10), "binned_outputs/square_002um/spatial/tissue_positions.parquet", [5, 4]),
        ("xenium_crop", (526, 27), "cells.csv.gz", [1, 2]),
    ],
)
def test_real_folders(real_data, name, shape, file, columns):
    path = real_data / "vendor" / name / file
    table = pd.read_parquet(path) if "parquet" in file else pd.read_csv(path, header=None if "list" in file else 0)
    adata = stgp.read(real_data / "vendor" / name)
    assert adata.shape == shape
    expected = table.set_index(table.iloc[:, 0]).loc[adata.obs_names].iloc[:, columns]
    np.testing.assert_allclose(adata.obsm["spatial"], expected, rtol=1e-12)
