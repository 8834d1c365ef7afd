//! What the simulator needs to judge itself: counts of rare branches, and bugs that it can plant.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

macro_rules! listed {
    ($(#[$doc:meta])* $name:ident { $($variant:ident,)* }) => {
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($variant,)* }

        impl $name {
            pub const ALL: &[$name] = &[$($name::$variant,)*];
        }
    };
}

listed!(
    /// A rare event. One that a long run never reaches is a hole in the simulator.
    Branch {
        AcknowledgedEarly,
        ActorRestarted,
        BacklogFull,
        CheckpointCutAtTick,
        CheckpointDelta,
        CheckpointFailed,
        CheckpointRetried,
        CopyBeforeWrite,
        CopyFilled,
        DuplicateWrite,
        EndedMemberWrote,
        EntryReplaced,
        Failover,
        Handover,
        HeldCompacted,
        HeldForView,
        LeaseReturned,
        LinkBanned,
        OperationWaited,
        Panicked,
        PeerRedialed,
        PromotedWithTail,
        RemovedKeysForgotten,
        RequestMoved,
        RestoreRetried,
        Restored,
        RowsSwept,
        ScaleOutRolledBack,
        SchedulerRecovered,
        ServerReturned,
        ShardStuck,
        SnapshotRestarted,
        StaleTermFenced,
        StateSaveFailed,
        UnfinishedCopyDropped,
        ViewFromPeer,
        WriteAbandoned,
        WriteRefused,
    }
);

listed!(
    /// A deliberate fault, which exists only with the `planted-bugs` feature.
    Bug {
        NoDuplicateCheck,
        AcknowledgeBeforeBackup,
        NoFencing,
        AnnounceBeforeSave,
        PromoteUnfinishedCopy,
        NoCopyBeforeWrite,
        MoveWithoutOptimizerState,
        MoveWithoutMemberRecords,
        SumInArrivalOrder,
    }
);

thread_local! {
    static REACHED: RefCell<BTreeMap<Branch, u64>> = const { RefCell::new(BTreeMap::new()) };
    static PLANTED: Cell<Option<Bug>> = const { Cell::new(None) };
}

pub fn reached(branch: Branch) {
    REACHED.with_borrow_mut(|reached| *reached.entry(branch).or_default() += 1);
}

/// The branches that this thread has reached since the last call.
pub fn take_reached() -> BTreeMap<Branch, u64> {
    REACHED.take()
}

#[inline(always)]
pub fn planted(bug: Bug) -> bool {
    cfg!(feature = "planted-bugs") && PLANTED.get() == Some(bug)
}

/// Plants a bug in the actors of this thread, or takes it out.
#[cfg(feature = "planted-bugs")]
pub fn plant(bug: Option<Bug>) {
    PLANTED.set(bug);
}
