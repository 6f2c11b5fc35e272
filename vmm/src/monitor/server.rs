//! The VM's side of the control socket. Each connection has a thread, so that `list` and `stop`
//! work during a migration, and one request at a time may work on the VM.

use std::fs::File;
use std::io::Read;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{self, AssertUnwindSafe};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll, ppoll};
use vmm_sys_util::sock_ctrl_msg::ScmSocket;

use super::{Commands, Reply, Request, State, Status};
use crate::base::Format;
use crate::base::Incompatible;
use crate::base::json_lines::write_line;
use crate::base::lock;
use crate::base::{ExitHandle, ExitReason};
use crate::devices::console::Remote;
use crate::migration::send::{self, Observer, Progress};
use crate::migration::{Vm, snapshot};
use crate::profiler::agent::Agent;
use crate::profiler::protocol::Shares;

const LONGEST_REQUEST: usize = 4096;
const LONGEST_WAIT_FOR_REQUEST: Duration = Duration::from_secs(10);
/// A request may come just as the one before it is finishing.
const LONGEST_WAIT_FOR_TURN: Duration = Duration::from_secs(1);
const LONGEST_WAIT_TO_STOP: Duration = Duration::from_millis(250);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub struct Server {
    /// `None` while a request works on it.
    vm: Mutex<Option<Vm>>,
    vm_is_back: Condvar,
    status: Mutex<Status>,
    exit: ExitHandle,
    agent: Agent,
    console: Remote,
    commands: Option<Arc<dyn Commands>>,
}

impl Server {
    pub fn new(vm: Vm, log: Option<PathBuf>, commands: Option<Arc<dyn Commands>>) -> Arc<Self> {
        let (manifest, plan) = (&vm.manifest, vm.manifest.plan.counters.as_ref());
        let shares = commands.as_ref().map(|it| it.workspace()).map(|it| Shares {
            root: it.root.unwrap_or("/".into()),
            writable: it.writable,
        });
        Arc::new(Self {
            status: Mutex::new(Status {
                name: manifest.name.clone(),
                state: state_of(&vm),
                pid: std::process::id(),
                vcpus: manifest.vcpus,
                memory_mib: manifest.memory_mib,
                freeze_mode: plan.map(|plan| plan.freeze_mode),
                log: log.map(|path| path.display().to_string()),
            }),
            exit: vm.machine.exit_handle().clone(),
            agent: Agent::new(&vm.machine, &manifest.name, plan, shares),
            console: vm.machine.console(),
            commands,
            vm: Mutex::new(Some(vm)),
            vm_is_back: Condvar::new(),
        })
    }

    /// Answers on `listener` for the rest of the process's life.
    pub fn listen(self: &Arc<Self>, listener: UnixListener) -> Result<()> {
        let server = Arc::clone(self);
        thread::Builder::new()
            .name("control".into())
            .spawn(move || {
                loop {
                    let Ok((connection, _)) = listener.accept() else {
                        // Out of descriptors, which may pass.
                        thread::sleep(LONGEST_WAIT_FOR_TURN);
                        continue;
                    };
                    let _ = server.accept(connection);
                }
            })?;
        Ok(())
    }

    /// Answers one connection, on a thread of its own.
    pub fn accept(self: &Arc<Self>, connection: UnixStream) -> Result<()> {
        let (server, thread) = (
            Arc::clone(self),
            thread::Builder::new().name("control".into()),
        );
        thread.spawn(move || server.answer(connection))?;
        Ok(())
    }

    /// Gives `work` the VM, which is listed as `doing` meanwhile.
    pub fn with_vm<T>(
        &self,
        doing: Option<State>,
        work: impl FnOnce(&mut Vm) -> Result<T>,
    ) -> Result<T> {
        let waited =
            (self.vm_is_back)
                .wait_timeout_while(lock(&self.vm), LONGEST_WAIT_FOR_TURN, |vm| vm.is_none());
        let taken = waited.unwrap_or_else(PoisonError::into_inner).0.take();
        let Some(mut vm) = taken else {
            let Status { name, state, .. } = &*lock(&self.status);
            bail!("{name} is busy ({state}); try again when that is over");
        };
        // A VM that has migrated away must never be resumed in the moment before its process ends.
        ensure!(!self.exit.is_over(), "the VM has ended");
        if let Some(doing) = doing {
            lock(&self.status).state = doing;
        }
        let result = work(&mut vm);
        lock(&self.status).state = state_of(&vm);
        *lock(&self.vm) = Some(vm);
        self.vm_is_back.notify_one();
        result
    }

    fn answer(&self, connection: UnixStream) {
        let carry_out = || self.carry_out(&connection);
        let outcome = panic::catch_unwind(AssertUnwindSafe(carry_out));
        if let Err(error) =
            outcome.unwrap_or_else(|_| Err(anyhow!("a bug in pmcvm failed the request")))
        {
            let failure = Reply::Failed {
                reason: format!("{error:#}"),
                incompatible: error.is::<Incompatible>(),
            };
            let _ = write_line(&connection, &failure);
        } else if self.exit.is_over() {
            // The end of the connection tells the command that this process is gone.
            std::mem::forget(connection);
        }
    }

    /// Ends the VM even if it is busy, or a vCPU is blocked on its console.
    fn stop(&self) {
        let exit = self.exit.clone();
        let _ = thread::Builder::new().spawn(move || {
            thread::sleep(LONGEST_WAIT_TO_STOP);
            exit.finish(Ok(ExitReason::Stopped));
        });
        let _ = self.with_vm(None, |vm| {
            vm.release();
            vm.end();
            Ok(())
        });
        self.exit.finish(Ok(ExitReason::Stopped));
    }

    fn ensure_unpaused(&self) -> Result<()> {
        let Status { name, state, .. } = &*lock(&self.status);
        ensure!(
            *state != State::Paused,
            "{name} is paused; continue it with `pmcvm resume {name}`"
        );
        Ok(())
    }

    fn commands(&self, protocol: u32) -> Result<&dyn Commands> {
        let name = lock(&self.status).name.clone();
        let commands = self.commands.as_deref().with_context(|| {
            format!(
                "{name} runs a system of its own, and `exec` needs a VM from `pmcvm start`; use \
                 `pmcvm console {name}`, or ssh through a published port"
            )
        })?;
        ensure!(
            protocol == pmcvm_protocol::VERSION,
            "{name} was started by another release of pmcvm; use that one, or start the VM again"
        );
        self.ensure_unpaused().map(|()| commands)
    }

    fn carry_out(&self, connection: &UnixStream) -> Result<()> {
        let (request, mut files) = read_request(connection)?;
        let reply = |reply: Reply| write_line(connection, &reply);
        match request {
            Request::Status => {
                let status = lock(&self.status).clone();
                reply(Reply::Status(status))
            }
            Request::Manifest => reply(self.with_vm(None, |vm| {
                vm.ensure_savable()?;
                Ok(Reply::Manifest(Box::new(vm.manifest.clone())))
            })?),
            Request::Pause => {
                (self.with_vm(None, |vm| vm.machine.pause())).and_then(|()| reply(Reply::Done))
            }
            Request::Resume => {
                self.commands.iter().for_each(|it| it.note_resumption());
                (self.with_vm(None, Vm::resume)).and_then(|()| reply(Reply::Done))
            }
            Request::Stop => {
                let _ = reply(Reply::Done);
                self.stop();
                Ok(())
            }
            Request::Watch => {
                reply(Reply::Watching(Box::new(self.agent.about.clone())))?;
                self.agent
                    .serve(connection, &|| lock(&self.status).state.to_string());
                Ok(())
            }
            Request::Exec { protocol } => {
                let commands = self.commands(protocol)?;
                reply(Reply::Executing(commands.workspace()))?;
                commands.serve(connection, files.pop())
            }
            Request::Console { is_typed } => {
                reply(Reply::Done)?;
                // What follows the reply would be taken for the guest's output.
                _ = self.console.serve(connection, is_typed);
                Ok(())
            }
            Request::Shutdown => {
                self.with_vm(None, |vm| {
                    self.ensure_unpaused()?;
                    if self.commands.is_none() {
                        vm.machine.press_power_button();
                    }
                    Ok(())
                })?;
                reply(Reply::Done)?;
                self.commands.iter().for_each(|it| it.power_off());
                Ok(())
            }
            Request::Snapshot { stop } => {
                let files = files
                    .try_into()
                    .ok()
                    .context("the request lacks its files")?;
                self.with_vm(Some(State::Saving), |vm| save(vm, files, stop, connection))
            }
            Request::Migrate(options) => {
                let socket = OwnedFd::from(files.pop().context("the request lacks its socket")?);
                self.with_vm(Some(State::Migrating), |vm| {
                    migrate(vm, &socket.into(), options, connection)
                })
            }
        }
    }
}

fn state_of(vm: &Vm) -> State {
    match vm.machine.is_paused() {
        true => State::Paused,
        false => State::Running,
    }
}

fn read_request(connection: &UnixStream) -> Result<(Request, Vec<File>)> {
    connection.set_read_timeout(Some(LONGEST_WAIT_FOR_REQUEST))?;
    let (mut line, mut length, mut files) = ([0; LONGEST_REQUEST], 0, Vec::new());
    while !line[..length].ends_with(b"\n") {
        let (read, file) = connection.recv_with_fd(&mut line[length..])?;
        files.extend(file);
        length += read;
        ensure!(read > 0 && files.len() <= 2, "the request is malformed");
    }
    connection.set_read_timeout(None)?;
    let request = Request::parse(str::from_utf8(&line[..length])?);
    Ok((request.context("the VM cannot read the request")?, files))
}

fn save(vm: &mut Vm, files: [File; 2], stop: bool, mut connection: &UnixStream) -> Result<()> {
    let was_running = !vm.machine.is_paused();
    let memory_bytes = snapshot::save(vm, files, stop)?;
    let told = write_line(connection, &Reply::Saved { memory_bytes });
    if stop && told.is_ok() && connection.read_exact(&mut [0]).is_ok() {
        vm.release();
        let _ = write_line(connection, &Reply::Done);
        vm.end();
    } else if was_running {
        vm.resume()?;
    }
    Ok(())
}

fn migrate(
    vm: &mut Vm,
    socket: &UnixStream,
    options: send::Options,
    connection: &UnixStream,
) -> Result<()> {
    let fate = &OnceLock::new();
    let mut observer = Command {
        connection,
        fate,
        last_report: Instant::now(),
    };
    // A socket's own timeout may be an eighth late.
    let limit = options.timeout.min(Duration::from_secs(u32::MAX.into()));
    let summary = thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, move || {
            let command = PollFd::new(connection.as_fd(), PollFlags::POLLIN);
            let reason = match ppoll(&mut [command], Some(limit.into()), None) {
                Ok(0) => format!(
                    "the migration did not finish within --timeout {}; raise that, or raise \
                     --downtime if the guest changes its memory faster than it can be sent",
                    options.timeout.as_secs_f64()
                ),
                _ => "the migration was cancelled".to_owned(),
            };
            if fate.set(Some(reason)).is_ok() {
                let _ = socket.shutdown(Shutdown::Both);
            }
        })?;
        let summary = send::migrate(vm, socket, options, &mut observer);
        let _ = connection.shutdown(Shutdown::Read);
        summary
    })?;
    let _ = write_line(connection, &Reply::Migrated(summary));
    if !options.dry_run {
        vm.end();
    }
    Ok(())
}

/// The `migrate` command, as the VM sees it.
struct Command<'a> {
    connection: &'a UnixStream,
    /// Set once: to the reason for calling it off, or to `None` at the point of no return.
    fate: &'a OnceLock<Option<String>>,
    last_report: Instant,
}

impl Observer for Command<'_> {
    fn report(&mut self, progress: Progress) {
        if self.last_report.elapsed() >= PROGRESS_INTERVAL && has_room(self.connection) {
            self.last_report = Instant::now();
            let _ = write_line(self.connection, &Reply::Progress(progress));
        }
    }

    fn cancellation(&self) -> Option<String> {
        self.fate.get().cloned().flatten()
    }

    fn commit(&self) -> bool {
        self.fate.set(None).is_ok()
    }
}

/// A command that has been suspended must not hold up the guest.
fn has_room(connection: &UnixStream) -> bool {
    let writable = PollFd::new(connection.as_fd(), PollFlags::POLLOUT);
    poll(&mut [writable], PollTimeout::ZERO) == Ok(1)
}
