"""The pages of a real ``tideover serve``, in real Chromium."""

import os

import pytest
from playwright.async_api import async_playwright, expect

from tests.support import services
from tests.support.machine import until
from tests.support.marks import slow
from tests.support.overnight import ADMIN, CALL, WAIT, copy_the_run, serve
from tideover.leases.http import RUNS_LISTED

pytestmark = pytest.mark.skipif(not services.find("chromium"), reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@pytest.fixture
async def sign_in():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=services.find("chromium"), args=["--disable-quic"])
        yield lambda password=ADMIN: browser.new_page(http_credentials={"username": "me", "password": password})
        await browser.close()


@pytest.mark.parametrize("either_ledger", ["sqlite", slow("postgresql")], indirect=True)
async def test_a_running_runs_page_and_the_list_reach_its_ending_unaided(machine, either_ledger, sign_in):
    machine.env["TIDEOVER_DATABASE_URL"] = os.environ.get("TIDEOVER_DATABASE_URL", "")
    async with machine.provider("hang", hedge_after="off") as provider:
        running = await machine.start("exec", "--", "sh", "-c", f"{CALL} & {WAIT}")
        url, listing, page = (await serve(machine)).url, await sign_in(), await sign_in()
        await until(lambda: provider.requests)
        await listing.goto(f"{url}/runs")
        await page.goto(f"{url}/{await listing.locator('td a').get_attribute('href')}")
        await expect(page.locator("#status")).to_contain_text("Turn 1: a call to lab/m has been in flight for")
        await page.locator(".lane .open").click()  # A fragment in the address must not end the refreshing.
        linked = await sign_in()  # Nor must one that the page is loaded with.
        await linked.goto(f"{page.url.partition('#')[0]}#a1")
        await expect(listing.locator(".outcome")).to_contain_text("running")
        (machine.work / "go").touch()
        await running.done()
    for each in (page, linked, listing):
        await expect(each.locator(".outcome")).to_contain_text("completed")
        await expect(each.locator("meta[http-equiv=refresh], script")).to_have_count(0)


@pytest.mark.agents
async def test_every_run_can_be_reached_and_every_wrong_turn_shows_the_way_on(machine, sign_in):
    machine.configure(1)
    await machine.tideover("exec", "false")
    copy_the_run(machine, RUNS_LISTED + 1, 1)
    url, page = (await serve(machine)).url, await sign_in()
    await page.goto(f"{url}/runs/")
    await page.get_by_text("failed", exact=True).click()
    await expect(page.locator(".totals")).to_contain_text(f"{RUNS_LISTED + 2} runs")
    await page.get_by_text("Older runs").click()
    await expect(page.locator("td a")).to_have_text([f"{RUNS_LISTED:012x}", f"{RUNS_LISTED + 1:012x}"])
    await page.get_by_text("stopped", exact=True).click()
    await expect(page.locator("main")).to_contain_text("No run matches.")

    wrong = {
        "runs/nope": "No run's id begins with 'nope'",
        "runs/nope/more": "There is no page at this address",
        "runs?since=7": "needs a unit",
        "runs?before=x": "first page",
    }
    for path, words in wrong.items():
        assert (await page.goto(f"{url}/{path}")).status in (400, 404)
        await expect(page.locator("main")).to_contain_text(words)
        assert await page.get_by_text("All runs").evaluate("link => link.href") == f"{url}/runs"

    stranger = await sign_in("wrong")
    assert (await stranger.goto(f"{url}/runs")).status == 401
    await expect(stranger.locator("main")).to_contain_text("Sign in with any user name")
