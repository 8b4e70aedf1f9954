//! Making teams, and asking about them.

use std::ffi::{c_int, c_long};

use crate::call::CallSite;
use crate::collective::{self, TeamHandle};
use crate::job::Job;
use crate::rma::Context;

const NUM_CONTEXTS: c_long = 1;
const FAILED: c_int = 1;

/// `shmem_team_config_t`.
#[repr(C)]
struct Config {
    contexts: c_int,
}

/// The configuration, if the mask names its one field. Other bits of the mask mean nothing.
fn masked<T>(call: CallSite, config: Option<T>, mask: c_long) -> Option<T> {
    if mask & NUM_CONTEXTS == 0 {
        return None;
    }
    if config.is_none() {
        call.fail(format_args!("the mask names a field, but the configuration is a null pointer"));
    }
    config
}

fn contexts_in(call: CallSite, config: Option<&Config>, mask: c_long) -> c_int {
    masked(call, config, mask).map_or(0, |config| config.contexts)
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_team_my_pe(call: CallSite, team: TeamHandle) -> c_int {
    Job::of(call).teams.get(team).map_or(-1, |team| team.group.rank as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_team_n_pes(call: CallSite, team: TeamHandle) -> c_int {
    Job::of(call).teams.get(team).map_or(-1, |team| team.group.members.len() as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_team_get_config(
    call: CallSite,
    team: TeamHandle,
    mask: c_long,
    config: Option<&mut Config>,
) -> c_int {
    let Some(team) = Job::of(call).teams.get(team) else { return FAILED };
    if let Some(config) = masked(call, config, mask) {
        config.contexts = team.contexts;
    }
    0
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_team_translate_pe(call: CallSite, from: TeamHandle, pe: c_int, to: TeamHandle) -> c_int {
    let job = Job::of(call);
    let translate = || {
        let world_pe = *job.teams.get(from)?.group.members.get(pe as usize)?;
        job.teams.get(to)?.group.rank_of(world_pe as usize)
    };
    translate().map_or(-1, |rank| rank as c_int)
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_team_split_strided(
    call: CallSite,
    parent: TeamHandle,
    start: c_int,
    stride: c_int,
    size: c_int,
    config: Option<&Config>,
    mask: c_long,
    made: &mut TeamHandle,
) -> c_int {
    let job = Job::of(call);
    *made = TeamHandle::INVALID;
    let Some(parent) = job.teams.get(parent) else { return FAILED };
    let rank = |index: c_int| (i64::from(start) + i64::from(stride) * i64::from(index)) as usize;
    if size < 1 || (stride == 0 && size > 1) || rank(0).max(rank(size - 1)) >= parent.group.members.len() {
        return FAILED;
    }
    *made = job.teams.split(&job.local, parent, (0..size).map(rank), contexts_in(call, config, mask));
    collective::sync(&job.messenger(call), &parent.group);
    0
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_team_split_2d(
    call: CallSite,
    parent: TeamHandle,
    width: c_int,
    row_config: Option<&Config>,
    row_mask: c_long,
    row: &mut TeamHandle,
    column_config: Option<&Config>,
    column_mask: c_long,
    column: &mut TeamHandle,
) -> c_int {
    let job = Job::of(call);
    *row = TeamHandle::INVALID;
    *column = TeamHandle::INVALID;
    let Some(parent) = job.teams.get(parent) else { return FAILED };
    if width < 1 {
        return FAILED;
    }
    let width = width as usize;
    let rank = parent.group.rank;
    let len = parent.group.members.len();
    let row_ranks = (rank / width * width..len).take(width);
    let column_ranks = (rank % width..len).step_by(width);
    *row = job.teams.split(&job.local, parent, row_ranks, contexts_in(call, row_config, row_mask));
    *column = job.teams.split(&job.local, parent, column_ranks, contexts_in(call, column_config, column_mask));
    collective::sync(&job.messenger(call), &parent.group);
    0
}

#[unsafe(no_mangle)]
extern "C" fn polyrail_team_destroy(call: CallSite, team: TeamHandle) {
    let job = Job::of(call);
    if team != TeamHandle::INVALID && !job.teams.destroy(team) {
        call.fail(format_args!("the team is a predefined one, or has been destroyed"));
    }
    let is_of_team = |context: &Context| context.team.as_ref().is_some_and(|its| its.handle == team.raw());
    job.contexts.destroy(&job.local, is_of_team);
}
