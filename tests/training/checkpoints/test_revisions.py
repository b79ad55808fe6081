"""A resumed run reads each Hub data set at the commit that it began with."""

from raytrain_app import load_job
from raytrain_app.config.schema.data import listed
from raytrain_app.prepare.pinning import with_stored_choices
from raytrain_app.run.folder import Record


def job_with(train, eval_source):
    def at(revision):
        return {"path": "org/ds", "revision": revision}

    data = {"train": list(map(at, train)), "eval": at(eval_source)}
    return load_job({"model": {"path": "org/model", "vision": "none"}, "data": data})


def test_each_source_keeps_its_own_commit_where_several_read_one_data_set():
    earlier = job_with(["aaa", "bbb"], "ccc")
    record = Record("2026-01-01", {}, {})
    for asked in (job_with([None, None], "ccc"), job_with([None, "bbb"], None)):
        data = with_stored_choices(asked, earlier, record).data
        assert [source.revision for source in (*listed(data.train), *listed(data.eval))] == ["aaa", "bbb", "ccc"]
    assert listed(with_stored_choices(job_with(["ddd"], None), earlier, record).data.train)[0].revision == "ddd"
