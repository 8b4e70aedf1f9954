//! What only files and GPU memory can do or suffer. The conformance suite has the rest.

mod copies;
mod fabrics;
mod files;
mod gpus;
mod hung;
