//! One session: a shell, a command or the SFTP server, started as any other command is.

use std::future::poll_fn;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;

use postern_protocol::process::{ProcessConfig, Pty, Size, Start};
use russh::server::Msg;
use russh::{Channel, ChannelMsg, ChannelReadHalf, ChannelWriteHalf};

use crate::process::pipe::Pipe;
use crate::process::spawn::{Child, spawn};
use crate::rpc::Error;
use crate::sftp;
use crate::state::Agent;
use crate::users::User;

/// SSH's number for it.
const STDERR: u32 = 1;
const CANNOT_RUN: u32 = 127;
/// Programs take its presence for a sign of SSH.
const CONNECTION: (&str, &str) = ("SSH_CONNECTION", "127.0.0.1 0 127.0.0.1 22");

enum Program {
    Shell,
    Command(Vec<u8>),
    Sftp,
}

pub(super) async fn serve(channel: Channel<Msg>, agent: Arc<Agent>, user: Option<String>) {
    let (mut from_client, to_client) = channel.split();
    let mut start = Start::default();
    let Some(program) = read_requests(&mut from_client, &mut start).await else {
        return;
    };
    let code = match launch(&agent, user, program, start) {
        Ok(child) => follow(child, from_client, &to_client).await,
        Err(error) => {
            let message = format!("postern: {}\r\n", error.message);
            let _ = to_client.extended_data_bytes(STDERR, message).await;
            Some(CANNOT_RUN)
        }
    };
    // These fail only if the client has gone.
    if let Some(code) = code {
        let _ = to_client.exit_status(code).await;
    }
    let _ = to_client.eof().await;
    let _ = to_client.close().await;
}

async fn read_requests(client: &mut ChannelReadHalf, start: &mut Start) -> Option<Program> {
    let env = &mut start.process.envs;
    env.insert(CONNECTION.0.into(), CONNECTION.1.into());
    loop {
        match client.wait().await? {
            ChannelMsg::RequestPty {
                term,
                col_width,
                row_height,
                ..
            } => {
                env.extend((!term.is_empty()).then(|| ("TERM".into(), term)));
                start.pty = Some(Pty {
                    size: size(col_width, row_height),
                });
            }
            // Clients send their locale unasked, and an image seldom has it.
            ChannelMsg::SetEnv {
                variable_name: name,
                ..
            } if name == "LANG" || name.starts_with("LC_") => {}
            ChannelMsg::SetEnv {
                variable_name,
                variable_value,
                ..
            } => _ = env.insert(variable_name, variable_value),
            ChannelMsg::RequestShell { .. } => return Some(Program::Shell),
            ChannelMsg::Exec { command, .. } => return Some(Program::Command(command)),
            ChannelMsg::RequestSubsystem { name, .. } if name == sftp::NAME => {
                return Some(Program::Sftp);
            }
            ChannelMsg::Close => return None,
            _ => {}
        }
    }
}

fn launch(
    agent: &Agent,
    user: Option<String>,
    program: Program,
    mut start: Start,
) -> Result<Child, Error> {
    let claim = agent.claim(user);
    let user = User::find(&claim.root, claim.name.as_deref())?;
    let words = match &program {
        Program::Shell => vec![&*user.shell, "-l"],
        Program::Command(command) => {
            let command =
                str::from_utf8(command).map_err(|_| Error::invalid("a command must be UTF-8"))?;
            vec![&*user.shell, "-c", command]
        }
        Program::Sftp => vec!["/proc/self/exe", sftp::NAME],
    };
    start.process = ProcessConfig {
        envs: start.process.envs,
        ..ProcessConfig::new(&words)
    };
    let environment = agent.settings.lock().environment();
    spawn(&start, &user, environment, Vec::new())
}

/// Returns the exit code, or `None` if the client leaves first. The command then loses its pipes,
/// or its terminal hangs up.
async fn follow(
    child: Child,
    from_client: ChannelReadHalf,
    to_client: &ChannelWriteHalf<Msg>,
) -> Option<u32> {
    let Child { exit, ends, .. } = child;
    let ending = async {
        let Some(terminal) = &ends.terminal else {
            let [stdout, stderr] = [0, 1].map(|index| &ends.output[index].pipe);
            tokio::join!(
                pass_output(stdout, None, to_client),
                pass_output(stderr, Some(STDERR), to_client)
            );
            return exit.await;
        };
        // A terminal ends with its command, whatever that has left running.
        let (mut exit, mut is_open) = (exit, true);
        let status = loop {
            tokio::select! {
                biased;
                status = &mut exit => break status,
                chunk = poll_fn(|context| terminal.poll_read(context)), if is_open => {
                    is_open = send(chunk, None, to_client).await;
                }
            }
        };
        let mut left = terminal.capacity();
        while left > 0
            && let Some(chunk) = terminal.read_now()
        {
            left = left.saturating_sub(chunk.len());
            if !send(chunk, None, to_client).await {
                break;
            }
        }
        status
    };
    tokio::select! {
        status = ending => status.ok().map(code_of),
        () = pass_input(from_client, ends.input, ends.terminal.as_deref()) => None,
    }
}

async fn pass_output(pipe: &Pipe, stream: Option<u32>, client: &ChannelWriteHalf<Msg>) {
    while send(
        poll_fn(|context| pipe.poll_read(context)).await,
        stream,
        client,
    )
    .await
    {}
}

/// False at the end of the output, or of the client.
async fn send(chunk: Vec<u8>, stream: Option<u32>, client: &ChannelWriteHalf<Msg>) -> bool {
    match stream {
        _ if chunk.is_empty() => false,
        None => client.data_bytes(chunk).await.is_ok(),
        Some(stream) => client.extended_data_bytes(stream, chunk).await.is_ok(),
    }
}

/// Returns once the client has closed the session.
async fn pass_input(
    mut client: ChannelReadHalf,
    mut input: Option<Arc<Pipe>>,
    terminal: Option<&Pipe>,
) {
    while let Some(message) = client.wait().await {
        match (message, &input, terminal) {
            (ChannelMsg::Data { data }, Some(pipe), _) if pipe.write_all(&data).await.is_err() => {
                input = None
            }
            (ChannelMsg::Eof, ..) => input = None,
            (
                ChannelMsg::WindowChange {
                    col_width,
                    row_height,
                    ..
                },
                _,
                Some(terminal),
            ) => {
                let _ = terminal.resize(size(col_width, row_height));
            }
            (ChannelMsg::Close, ..) => return,
            _ => {}
        }
    }
}

fn size(columns: u32, rows: u32) -> Size {
    let [cols, rows] = [columns, rows].map(|it| it.try_into().unwrap_or(u16::MAX));
    Size { cols, rows }
}

/// As a shell gives it.
fn code_of(status: ExitStatus) -> u32 {
    let code = status.code().or(status.signal().map(|number| 128 + number));
    code.unwrap_or_default().cast_unsigned()
}
