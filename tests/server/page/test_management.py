"""Renaming, merging and removing speakers and recordings."""

import pytest
from playwright.sync_api import expect
from serving import list_clips

from page.app import BOB, CY, count_recordings

pytestmark = pytest.mark.filterwarnings("ignore::speakerid.SpeakerIdWarning")


def test_name_field_lanes_and_results_follow_renames_and_removals(app, database, meeting, get_wav):
    app.drop("#timeline", {"meeting.wav": meeting()})
    expect(app.tray).to_contain_text("meeting.wav has 3 speakers: Ann, Unknown speaker 1, Bob")
    app.drop("#live", {"door.wav": get_wav((BOB, 6), (BOB, 7))})
    expect(app.page.locator("#live [role=status]")).to_have_text("Bobspeaks in door.wav")
    app.click_speaker_action("Bob", "Add more")
    app.click_speaker_action("Bob", "Rename")
    app.submit_name("Rob")
    expect(app.lane_names).to_have_text(["Ann", "Unknown speaker 1", "Rob"])
    expect(app.live_speaker).to_have_text("Rob")

    database.rename("Rob", "Robin")  # By another client.
    app.drop("#enrollment", {"more.wav": get_wav((BOB, 7))})
    expect(app.tray).to_contain_text("of speech to Robin")
    assert count_recordings(database) == {"Ann": 6, "Robin": 7}
    app.click_speaker_action("Robin", "Remove")
    app.click("Remove", app.dialog)
    expect(app.lane_names).to_have_text(["Ann", "Unknown speaker 1", "Unknown speaker 3"])
    expect(app.live_speaker).to_have_text("Not listening")
    expect(app.name_input).to_have_value("")


def test_merge_requires_a_choice_and_matching_speakers(app, database):
    app.click_speaker_action("Ann", "Merge")
    expect(app.dialog).to_contain_text("cannot be undone")
    app.click("Merge", app.dialog)
    expect(app.dialog.locator("select:invalid")).to_be_visible()
    app.dialog.get_by_role("combobox").select_option("Bob")
    app.click("Merge", app.dialog)
    expect(app.dialog.locator(".error")).to_contain_text("Ann")
    expect(app.dialog.locator(".error")).not_to_contain_text("force")
    assert count_recordings(database) == {"Ann": 6, "Bob": 6}
    app.click("Merge anyway")
    expect(app.speaker_names).to_have_text(["Bob"])


def test_remove_recording_dialog_updates_after_concurrent_removal(app, database, speaker_corpus):
    first_clip, second_clip = list_clips(speaker_corpus, CY)[:2]
    [first_id] = database.enroll("Cy", first_clip).recordings
    database.enroll("Cy", second_clip)
    app.simulate_tab_focus()
    app.click_speaker_action("Cy", f"Remove {second_clip.name}")
    expect(app.dialog).to_contain_text("Cy keeps 1 other recording.")
    # Another client removes the first recording just before this request reaches the server.
    app.page.route(
        "**/recordings/*",
        lambda route: (database.remove_recording("Cy", first_id), route.continue_()),
        times=1,
    )
    app.click("Remove", app.dialog)
    expect(app.dialog.locator(".error")).to_be_visible()
    expect(app.dialog).to_contain_text("the only recording of Cy, who is removed with it")
    assert count_recordings(database)["Cy"] == 1
    app.click("Remove", app.dialog)
    expect(app.speaker_names).to_have_text(["Ann", "Bob"])
